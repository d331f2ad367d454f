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

// Everything that bulkhead adds to containerd's configuration is in a managed block, between these two lines. The
// text outside such blocks is the operator's, and is never rewritten.
const (
	blockStart = "# Added by bulkhead install, which rewrites these lines.\n"
	blockEnd   = "# End of bulkhead's lines.\n"
)

var managedBlock = regexp.MustCompile(`(?ms)^` + regexp.QuoteMeta(blockStart) + `.*?^` + regexp.QuoteMeta(blockEnd))

const dropInName = "bulkhead.toml"

// readUnmanaged reads a file without its managed blocks.
func readUnmanaged(path string) ([]byte, error) {
	text, err := os.ReadFile(path)
	return managedBlock.ReplaceAll(text, nil), err
}

// blocks is the content of one file's managed blocks. There are two, because in TOML a top-level key must come before
// the first table, and a new table must come after the operator's top-level keys.
type blocks struct{ top, bottom string }

// applyTo returns text with these blocks in place of any that it has.
func (b blocks) applyTo(text string) string {
	text = managedBlock.ReplaceAllString(text, "")
	if b.top != "" {
		text = blockStart + b.top + blockEnd + text
	}
	if b.bottom != "" {
		if text != "" && !strings.HasSuffix(text, "\n") {
			text += "\n"
		}
		text += blockStart + b.bottom + blockEnd
	}
	return text
}

// register plans to add the runtime and its classes to the configuration whose main file is at mainPath.
func (p *Plan) register(mainPath string, classes []string) error {
	config, err := ctdconfig.LoadWith(mainPath, readUnmanaged)
	if err != nil {
		return err
	}
	// LoadWith has already reported every error except a missing file, which counts as empty.
	text, _ := readUnmanaged(mainPath)
	mainFile, _ := ctdconfig.Parse(mainPath, text)

	// A file with no version is in version 1. Adding a version is safe only if no setting would change its meaning.
	dependsOnVersion := len(mainFile.Plugins)+len(mainFile.DisabledPlugins)+len(mainFile.Imports) > 0
	if config.Version == 1 || (config.Version < 2 && dependsOnVersion) {
		p.addNote(mainPath + " has no version = 2 or later, and is left as it is. " +
			"ctr, nerdctl and Docker need nothing there. For Kubernetes, migrate it and run this again.")
		return nil
	}
	if config.CRIOff {
		p.addNote("CRI is in disabled_plugins in " + mainPath + ". Only Kubernetes needs it.")
	}

	tables := p.runtimeTables(config, classes)
	return p.rewriteConfig(mainPath, placeTables(tables, config, mainPath, mainFile))
}

func (p *Plan) unregister(mainPath string) error {
	return p.rewriteConfig(mainPath, nil)
}

// runtimeTables returns a TOML table for each of bulkhead's runtime handlers that the operator has not defined.
func (p *Plan) runtimeTables(config *ctdconfig.Config, classes []string) string {
	handlers := []string{"bulkhead"}
	for _, class := range classes {
		handlers = append(handlers, "bulkhead-"+class)
	}

	var text strings.Builder
	plugin := ctdconfig.Plugin(config.Version)
	for _, name := range handlers {
		if existing, defined := config.Runtimes[name]; defined {
			p.addNote(existing.Table + " is yours, and is left as it is. bulkhead doctor checks it.")
			continue
		}
		fmt.Fprintln(&text, ctdconfig.RuntimeTable(plugin, name))
		fmt.Fprintln(&text, `runtime_type = "io.containerd.`+name+`.v1"`)
		fmt.Fprintln(&text, ctdconfig.AnnotationsLine)
		fmt.Fprintln(&text, `container_annotations = ["io.bulkhead.*"]`)
	}

	// containerd 1.x drops its built-in runc handler as soon as a file defines any handler.
	if config.Version < 3 && len(config.Runtimes) == 0 {
		fmt.Fprintln(&text, ctdconfig.RuntimeTable(plugin, "runc"))
		fmt.Fprintln(&text, `runtime_type = "io.containerd.runc.v2"`)
	}
	return text.String()
}

// placeTables chooses the file that gets the runtime tables, and returns the managed blocks by the path of their file.
func placeTables(tables string, config *ctdconfig.Config, mainPath string, mainFile ctdconfig.File) map[string]blocks {
	switch {
	case tables == "":
		return nil
	case config.Version < 2:
		return map[string]blocks{mainPath: {top: "version = 2\n", bottom: tables}}
	case config.Version == 2:
		// containerd 1.x takes a plugin's whole table from the last file that has it, so a drop-in file would discard
		// the operator's CRI settings.
		return map[string]blocks{cmp.Or(config.LastCRI, mainPath): {bottom: tables}}
	}

	dropInBlocks := blocks{bottom: fmt.Sprintf("version = %d\n%s", config.Version, tables)}
	if dropIn := findDropIn(mainFile.ImportPatterns(mainPath)); dropIn != "" {
		return map[string]blocks{dropIn: dropInBlocks}
	}
	if mainFile.Imports == nil {
		dropIn := filepath.Join(filepath.Dir(mainPath), "conf.d", dropInName)
		return map[string]blocks{
			dropIn:   dropInBlocks,
			mainPath: {top: fmt.Sprintf("imports = [%q]\n", dropIn)},
		}
	}
	// The list of imports is the operator's, and it matches no drop-in file.
	return map[string]blocks{mainPath: {bottom: tables}}
}

// findDropIn returns the path of a drop-in file that one of the import patterns matches and that holds no text of the
// operator's, or "" if there is no such path.
func findDropIn(patterns []string) string {
	for _, pattern := range patterns {
		path := filepath.Join(filepath.Dir(pattern), dropInName)
		matches, _ := filepath.Match(pattern, path)
		if !matches || strings.ContainsAny(path, "*?[") {
			continue
		}
		if text, _ := readUnmanaged(path); len(text) == 0 {
			return path
		}
	}
	return ""
}

// rewriteConfig plans to give the files in wanted their managed blocks, and to remove those of every other file.
func (p *Plan) rewriteConfig(mainPath string, wanted map[string]blocks) error {
	current, err := ctdconfig.Load(mainPath)
	if err != nil {
		// A managed block may conflict with lines that the operator has added since.
		current, err = ctdconfig.LoadWith(mainPath, readUnmanaged)
	}
	if err != nil {
		return err
	}

	paths := slices.AppendSeq(current.Files, maps.Keys(wanted))
	slices.Sort(paths)
	paths = slices.Compact(paths)

	// The main file must never import a missing file, so it is written last when adding and first when removing.
	paths = slices.DeleteFunc(paths, func(path string) bool { return path == mainPath })
	if len(wanted) > 0 {
		paths = append(paths, mainPath)
	} else {
		paths = slices.Insert(paths, 0, mainPath)
	}

	for _, path := range paths {
		if err := p.rewriteFile(path, wanted[path]); err != nil {
			return err
		}
	}
	return nil
}

// rewriteFile plans to replace the managed blocks of one file, and to remove the file if that leaves it empty.
func (p *Plan) rewriteFile(path string, wanted blocks) error {
	// A symlink stays a symlink, and the file keeps its mode.
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	mode := fs.FileMode(0o644)
	if info, err := os.Stat(path); err == nil {
		mode = info.Mode()
	}

	old, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	text := wanted.applyTo(string(old))
	if text == string(old) {
		return nil
	}
	if _, err := ctdconfig.Parse(path, []byte(text)); err != nil {
		return fmt.Errorf("the runtime cannot be added (%w); add this by hand:\n%s", err, wanted.bottom)
	}

	p.Restart = true
	if text == "" {
		p.addRemove(path)
	} else {
		p.addWrite(Step{Path: path, Adds: wanted.top + wanted.bottom, data: []byte(text), mode: mode})
	}
	return nil
}
