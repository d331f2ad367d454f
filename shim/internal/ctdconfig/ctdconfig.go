// Package ctdconfig reads the part of containerd's configuration that concerns runtimes.
package ctdconfig

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/pelletier/go-toml/v2"
)

// DefaultPath is where containerd looks for its configuration.
const DefaultPath = "/etc/containerd/config.toml"

// AnnotationsLine has containerd pass a pod's annotations for bulkhead on to it.
const AnnotationsLine = `pod_annotations = ["io.bulkhead.*"]`

// The plugin that has the runtimes in configuration version 2, and from version 3 on.
const (
	criPluginV2 = "io.containerd.grpc.v1.cri"
	criPluginV3 = "io.containerd.cri.v1.runtime"
)

// Plugin returns the one that has the runtimes in a version of the configuration.
func Plugin(version int) string {
	if version >= 3 {
		return criPluginV3
	}
	return criPluginV2
}

// RuntimeTable returns the header of a runtime's table.
func RuntimeTable(plugin, name string) string {
	return fmt.Sprintf("[plugins.%q.containerd.runtimes.%s]", plugin, name)
}

// File is one file of the configuration.
type File struct {
	Version         int
	Imports         []string
	DisabledPlugins []string `toml:"disabled_plugins"`
	Plugins         map[string]struct {
		Containerd struct{ Runtimes map[string]Runtime }
	}
}

// Runtime is one of CRI's runtime handlers.
type Runtime struct {
	Type           string   `toml:"runtime_type"`
	PodAnnotations []string `toml:"pod_annotations"`
	Options        *struct{ ConfigPath string }
	// Table is the header of its table.
	Table string `toml:"-"`
}

// ConfigPath returns the policy that the runtime's options name, if any.
func (r Runtime) ConfigPath() string {
	if r.Options == nil {
		return ""
	}
	return r.Options.ConfigPath
}

// Parse reads the text of the file at path.
func Parse(path string, text []byte) (file File, err error) {
	if err = toml.Unmarshal(text, &file); err == nil {
		return file, nil
	}
	if placed, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := placed.Position()
		return file, fmt.Errorf("%s, line %d: %w", path, line, err)
	}
	return file, fmt.Errorf("%s: %w", path, err)
}

// Patterns returns the imports of the file at path, as absolute globs.
func (f File) Patterns(path string) (patterns []string) {
	for _, pattern := range f.Imports {
		if !filepath.IsAbs(pattern) {
			pattern = filepath.Join(filepath.Dir(path), pattern)
		}
		patterns = append(patterns, pattern)
	}
	return patterns
}

// Config is a configuration with its imports.
type Config struct {
	Version  int
	CRIOff   bool
	Runtimes map[string]Runtime
	// Files are those that were read, in order. LastCRI is the last that has CRI's version 2 table.
	Files   []string
	LastCRI string
}

// Load reads a configuration. A missing one is empty.
func Load(path string) (*Config, error) { return LoadWith(path, os.ReadFile) }

// LoadWith reads a configuration through read.
func LoadWith(path string, read func(string) ([]byte, error)) (*Config, error) {
	c := &Config{Runtimes: map[string]Runtime{}}
	return c, c.load(path, read)
}

func (c *Config) load(path string, read func(string) ([]byte, error)) error {
	text, err := read(path)
	if slices.Contains(c.Files, path) || errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	c.Files = append(c.Files, path)
	file, err := Parse(path, text)
	if err != nil {
		return err
	}
	c.Version = cmp.Or(c.Version, file.Version)
	c.CRIOff = c.CRIOff || slices.Contains(file.DisabledPlugins, "cri") || slices.Contains(file.DisabledPlugins, criPluginV2)
	if _, has := file.Plugins[criPluginV2]; has {
		c.LastCRI = path
	}
	for _, plugin := range []string{criPluginV2, criPluginV3} {
		for name, r := range file.Plugins[plugin].Containerd.Runtimes {
			earlier := c.Runtimes[name]
			if r.PodAnnotations == nil {
				r.PodAnnotations = earlier.PodAnnotations
			}
			r.Type, r.Options, r.Table = cmp.Or(r.Type, earlier.Type), cmp.Or(r.Options, earlier.Options), RuntimeTable(plugin, name)
			c.Runtimes[name] = r
		}
	}
	for _, pattern := range file.Patterns(path) {
		imports, _ := filepath.Glob(pattern)
		for _, imported := range imports {
			if err := c.load(imported, read); err != nil {
				return err
			}
		}
	}
	return nil
}
