package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// programs go in bin. The front is last, so containerd never finds it without the rest.
var programs = []string{"bulkhead", "bulkhead-files", "bulkhead-gateway", "bulkhead-vmm", "bulkhead-wasm", invocation.ResidentBinary, invocation.FrontBinary}

// Options say where things are.
type Options struct {
	// Source has the programs. ../lib/bulkhead from there may have runsc and the guest.
	Source, Prefix           string
	Policy, ContainerdConfig string
	// Classes are further names for the runtime, for a policy to match.
	Classes []string
	// KeepPrograms leaves those to a package manager.
	KeepPrograms bool
}

func (o Options) bin(name string) string { return filepath.Join(o.Prefix, "bin", name) }
func (o Options) lib() string            { return filepath.Join(o.Prefix, "lib", "bulkhead") }

func classBinary(class string) string { return "containerd-shim-bulkhead-" + class + "-v1" }

// installedClasses returns those that an earlier run made.
func (o Options) installedClasses() (classes []string) {
	links, _ := filepath.Glob(o.bin(classBinary("*")))
	for _, link := range links {
		if target, _ := os.Readlink(link); target == invocation.FrontBinary {
			classes = append(classes, strings.TrimSuffix(strings.TrimPrefix(filepath.Base(link), "containerd-shim-bulkhead-"), "-v1"))
		}
	}
	return classes
}

var className = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]{0,40}[a-z0-9])?$`)

// Install plans an installation, or an upgrade.
func Install(o Options) (*Plan, error) {
	for _, class := range o.Classes {
		if !className.MatchString(class) {
			return nil, fmt.Errorf("%s cannot name a class; use lower-case letters, digits and dashes", class)
		}
	}
	p := &Plan{}
	if !o.KeepPrograms {
		if err := p.copyPrograms(o); err != nil {
			return nil, err
		}
	}
	classes := slices.Compact(slices.Sorted(slices.Values(append(o.installedClasses(), o.Classes...))))
	for _, class := range classes {
		p.symlink(o.bin(classBinary(class)), invocation.FrontBinary)
	}
	if _, err := os.Lstat(o.Policy); errors.Is(err, fs.ErrNotExist) {
		p.write(o.Policy, []byte(policy.DefaultText), 0o644)
	}
	return p, p.register(o.ContainerdConfig, classes)
}

func (p *Plan) copyPrograms(o Options) error {
	copyFile := func(to, from string, mode fs.FileMode) error {
		data, err := os.ReadFile(from)
		if err == nil {
			p.write(to, data, mode)
		}
		return err
	}
	lib := filepath.Join(o.Source, "..", "lib", "bulkhead")
	err := filepath.Walk(lib, func(path string, info fs.FileInfo, err error) error {
		if err != nil || info.IsDir() {
			return err
		}
		mode := fs.FileMode(0o644)
		if info.Mode()&0o100 != 0 {
			mode = 0o755
		}
		return copyFile(o.lib()+strings.TrimPrefix(path, lib), path, mode)
	})
	if errors.Is(err, fs.ErrNotExist) {
		p.Notes = append(p.Notes, "No runsc or guest kernel comes with these programs. make install, or a package, brings them.")
	} else if err != nil {
		return err
	}
	for _, name := range programs {
		if err := copyFile(o.bin(name), filepath.Join(o.Source, name), 0o755); err != nil {
			return fmt.Errorf("%w; bulkhead's programs must all be in one folder", err)
		}
	}
	return nil
}

// Uninstall plans to undo Install. The policy and the audit log stay.
func Uninstall(o Options) (*Plan, error) {
	p := &Plan{}
	if err := p.unregister(o.ContainerdConfig); err != nil {
		return nil, err
	}
	for _, class := range o.installedClasses() {
		p.remove(o.bin(classBinary(class)))
	}
	if _, err := os.Lstat(o.Policy); err == nil {
		p.Notes = append(p.Notes, "The policy "+o.Policy+" and the audit log are kept.")
	}
	if o.KeepPrograms {
		return p, nil
	}
	for _, name := range slices.Backward(programs) {
		p.remove(o.bin(name))
	}
	var paths []string
	_ = filepath.WalkDir(o.lib(), func(path string, _ fs.DirEntry, err error) error {
		paths = append(paths, path)
		return err
	})
	for _, path := range slices.Backward(paths) {
		p.remove(path)
	}
	return p, nil
}
