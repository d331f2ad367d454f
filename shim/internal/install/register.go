package install

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/ctdconfig"
)

// What bulkhead adds to a file is between these lines. The rest is never rewritten.
const (
	begin = "# Added by bulkhead install, which rewrites these lines.\n"
	end   = "# End of bulkhead's lines.\n"
)

var ownLines = regexp.MustCompile(`(?ms)^` + regexp.QuoteMeta(begin) + `.*?^` + regexp.QuoteMeta(end))

// operatorsText reads a file without bulkhead's lines.
func operatorsText(path string) ([]byte, error) {
	text, err := os.ReadFile(path)
	return ownLines.ReplaceAll(text, nil), err
}

// addition is what goes at the top and at the end of a file.
type addition struct{ top, tail string }

func (p *Plan) register(path string, classes []string) error {
	config, err := ctdconfig.LoadWith(path, operatorsText)
	if err != nil {
		return err
	}
	text, _ := operatorsText(path)
	main, _ := ctdconfig.Parse(path, text)
	additions := map[string]addition{}
	if config.Version < 2 {
		if config.Version == 1 || len(main.Plugins)+len(main.DisabledPlugins)+len(main.Imports) > 0 {
			p.Notes = append(p.Notes, path+" has no version = 2 or later, and is left as it is. ctr, nerdctl and Docker need nothing there. For Kubernetes, migrate it and run this again.")
			return nil
		}
		additions[path] = addition{top: "version = 2\n"}
	}
	if config.CRIOff {
		p.Notes = append(p.Notes, "CRI is in disabled_plugins in "+path+". Only Kubernetes needs it.")
	}
	tables := p.tables(config, classes)
	switch dropIn := findDropIn(main.Patterns(path)); {
	case tables == "":
		clear(additions)
	case config.Version < 3:
		// containerd 1.x takes a plugin's whole table from the last file that has it, so a drop-in would wipe the rest.
		target := cmp.Or(config.LastCRI, path)
		additions[target] = addition{top: additions[target].top, tail: tables}
	case dropIn != "":
		additions[dropIn] = addition{tail: fmt.Sprintf("version = %d\n%s", config.Version, tables)}
	case main.Imports == nil:
		dropIn = filepath.Join(filepath.Dir(path), "conf.d", "bulkhead.toml")
		additions[dropIn] = addition{tail: fmt.Sprintf("version = %d\n%s", config.Version, tables)}
		additions[path] = addition{top: fmt.Sprintf("imports = [%q]\n", dropIn)}
	default:
		additions[path] = addition{tail: tables}
	}
	return p.rewrite(path, additions)
}

// findDropIn returns a file for bulkhead that one of the imports would match.
func findDropIn(patterns []string) string {
	for _, pattern := range patterns {
		path := filepath.Join(filepath.Dir(pattern), "bulkhead.toml")
		if matches, _ := filepath.Match(pattern, path); matches && !strings.ContainsAny(path, "*?[") {
			if text, _ := operatorsText(path); len(text) == 0 {
				return path
			}
		}
	}
	return ""
}

// tables returns one for each handler that the operator has not defined.
func (p *Plan) tables(config *ctdconfig.Config, classes []string) string {
	var text strings.Builder
	plugin := ctdconfig.Plugin(config.Version)
	for _, class := range append([]string{""}, classes...) {
		name := strings.TrimSuffix("bulkhead-"+class, "-")
		if own, defined := config.Runtimes[name]; defined {
			p.Notes = append(p.Notes, own.Table+" is yours, and is left as it is. bulkhead doctor checks it.")
			continue
		}
		fmt.Fprintf(&text, "%s\nruntime_type = \"io.containerd.%s.v1\"\n%s\ncontainer_annotations = [\"io.bulkhead.*\"]\n",
			ctdconfig.RuntimeTable(plugin, name), name, ctdconfig.AnnotationsLine)
	}
	// containerd 1.x forgets its default runtime as soon as a file names any.
	if config.Version < 3 && len(config.Runtimes) == 0 {
		fmt.Fprintf(&text, "%s\nruntime_type = \"io.containerd.runc.v2\"\n", ctdconfig.RuntimeTable(plugin, "runc"))
	}
	return text.String()
}

func (p *Plan) unregister(path string) error { return p.rewrite(path, nil) }

// rewrite gives each file of the configuration its addition, and takes earlier ones out.
func (p *Plan) rewrite(main string, additions map[string]addition) error {
	present, err := ctdconfig.Load(main)
	if err != nil {
		// bulkhead's lines may clash with some that the operator has added since.
		if present, err = ctdconfig.LoadWith(main, operatorsText); err != nil {
			return err
		}
	}
	paths := slices.Compact(slices.Sorted(slices.Values(append(slices.Collect(maps.Keys(additions)), present.Files...))))
	// The main file must never import one that is missing.
	paths = slices.DeleteFunc(paths, func(path string) bool { return path == main })
	if len(additions) > 0 {
		paths = append(paths, main)
	} else {
		paths = slices.Insert(paths, 0, main)
	}
	for _, path := range paths {
		if err := p.rewriteFile(path, additions[path]); err != nil {
			return err
		}
	}
	return nil
}

func (p *Plan) rewriteFile(path string, add addition) error {
	mode := fs.FileMode(0o644)
	if actual, err := filepath.EvalSymlinks(path); err == nil {
		path = actual
	}
	if info, err := os.Stat(path); err == nil {
		mode = info.Mode()
	}
	old, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	text := ownLines.ReplaceAllString(string(old), "")
	if add.top != "" {
		text = begin + add.top + end + text
	}
	if add.tail != "" {
		if text != "" && !strings.HasSuffix(text, "\n") {
			text += "\n"
		}
		text += begin + add.tail + end
	}
	if text == string(old) {
		return nil
	}
	if _, err := ctdconfig.Parse(path, []byte(text)); err != nil {
		return fmt.Errorf("the runtime cannot be added (%w); add this by hand:\n%s", err, add.tail)
	}
	if p.Restart = true; text == "" {
		p.remove(path)
	} else if p.write(path, []byte(text), mode) {
		p.Steps[len(p.Steps)-1].Adds = add.top + add.tail
	}
	return nil
}
