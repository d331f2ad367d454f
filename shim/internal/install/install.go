// Package install installs bulkhead on a host and registers it with containerd, and undoes both.
//
// Install and Uninstall change nothing themselves. They return a Plan of the files that differ from what is wanted,
// so a dry run, a first run and a repeated run all share one code path.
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
	"github.com/bulkhead-runtime/bulkhead/shim/internal/distro"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// binaries are installed in PREFIX/bin in this order. The front is last, so containerd never finds it without the rest.
var binaries = []string{
	"bulkhead",
	"bulkhead-component",
	"bulkhead-engine",
	"bulkhead-files",
	"bulkhead-gateway",
	"bulkhead-vmm",
	"bulkhead-wasm",
	invocation.ResidentBinary,
	invocation.FrontBinary,
}

// Options says what to install, and where.
type Options struct {
	// Source is the directory that holds the binaries. Source/../lib/bulkhead may hold runsc and the VM guest's files.
	Source string
	// Prefix is the directory whose bin and lib/bulkhead are written.
	Prefix string
	// Policy is where the default policy is written, if no file is there.
	Policy string
	// Node is the containerd to register with.
	Node *distro.Node
	// Classes are registered as additional runtimes, named bulkhead-CLASS, which a policy's rules can match.
	Classes []string
	// KeepBinaries leaves the binaries and lib/bulkhead alone, because a package manager owns them.
	KeepBinaries bool
}

func (o Options) binPath(name string) string { return filepath.Join(o.Prefix, "bin", name) }
func (o Options) libDir() string             { return filepath.Join(o.Prefix, "lib", "bulkhead") }
func (o Options) sourceLibDir() string       { return filepath.Join(o.Source, "..", "lib", "bulkhead") }

// containerd derives a shim's binary from the runtime's name, so each class needs its own symlink to the front.
const (
	classLinkPrefix = "containerd-shim-bulkhead-"
	classLinkSuffix = "-v1"
)

func (o Options) classLink(class string) string {
	return o.binPath(classLinkPrefix + class + classLinkSuffix)
}

// installedClasses returns the classes whose symlinks an earlier run created.
func (o Options) installedClasses() []string {
	var classes []string
	links, _ := filepath.Glob(o.classLink("*"))
	for _, link := range links {
		if target, _ := os.Readlink(link); target == invocation.FrontBinary {
			class := strings.TrimPrefix(filepath.Base(link), classLinkPrefix)
			classes = append(classes, strings.TrimSuffix(class, classLinkSuffix))
		}
	}
	return classes
}

var validClass = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]{0,40}[a-z0-9])?$`)

func newPlan(o Options) *Plan {
	return &Plan{RestartCommand: o.Node.RestartCommand(), Distribution: o.Node.Name, Prefix: o.Prefix}
}

// Install plans an installation or an upgrade.
func Install(o Options) (*Plan, error) {
	if o.Node.Unsupported != nil {
		return nil, o.Node.Unsupported
	}
	for _, class := range o.Classes {
		if !validClass.MatchString(class) {
			return nil, fmt.Errorf("%s cannot name a class; use lower-case letters, digits and dashes", class)
		}
	}

	p := newPlan(o)
	if err := p.keepRunsc(o); err != nil {
		return nil, err
	}
	if !o.KeepBinaries {
		if err := p.copyLibDir(o); err != nil {
			return nil, err
		}
		if err := p.copyBinaries(o); err != nil {
			return nil, err
		}
	}

	classes := append(o.installedClasses(), o.Classes...)
	slices.Sort(classes)
	classes = slices.Compact(classes)
	for _, class := range classes {
		p.addSymlink(o.classLink(class), invocation.FrontBinary)
	}

	if _, err := os.Lstat(o.Policy); errors.Is(err, fs.ErrNotExist) {
		p.addWrite(Step{Path: o.Policy, data: []byte(policy.DefaultText), mode: 0o644})
	}
	if err := p.register(o, classes); err != nil {
		return nil, err
	}
	p.considerOthers(o.Node)
	return p, p.checkFilesystems()
}

// considerOthers deals with the host's other containerds. Earlier releases registered in the system's even on a node
// whose pods run elsewhere. That is undone only if this node runs and the other serves no CRI, so no kubelet can need it.
func (p *Plan) considerOthers(node *distro.Node) {
	for _, other := range node.Others {
		switch {
		case other.Embedded() || other.ServesCRI():
			p.addNote(fmt.Sprintf("This run is for %s. The host also has %s: use --distribution %[2]s for that.",
				node.Name, other.Name))
		case node.Daemon != nil:
			p.unregisterOther(other)
		}
	}
}

func (p *Plan) copyLibDir(o Options) error {
	source := o.sourceLibDir()
	err := filepath.Walk(source, func(path string, info fs.FileInfo, err error) error {
		if err != nil || info.IsDir() {
			return err
		}
		mode := fs.FileMode(0o644)
		if info.Mode()&0o100 != 0 {
			mode = 0o755
		}
		return p.addCopy(o.libDir()+strings.TrimPrefix(path, source), path, mode)
	})
	if errors.Is(err, fs.ErrNotExist) {
		p.addNote("No runsc or guest kernel comes with these programs. make install, or a package, brings them.")
		return nil
	}
	return err
}

func (p *Plan) copyBinaries(o Options) error {
	for _, name := range binaries {
		if err := p.addCopy(o.binPath(name), filepath.Join(o.Source, name), 0o755); err != nil {
			return fmt.Errorf("%w; bulkhead's programs must all be in one directory", err)
		}
	}
	return nil
}

// Unregister plans to undo Install's changes to containerd's configuration, and no others.
func Unregister(o Options) (*Plan, error) {
	p := newPlan(o)
	if err := p.unregister(o.Node); err != nil {
		return nil, err
	}
	return p, p.checkFilesystems()
}

// Uninstall plans to undo Install, for each containerd on the host. It keeps the policy, the audit log and checkpoints.
func Uninstall(o Options) (*Plan, error) {
	p, err := Unregister(o)
	if err != nil {
		return nil, err
	}
	for _, other := range o.Node.Others {
		p.unregisterOther(other)
	}
	for _, class := range o.installedClasses() {
		p.addRemove(o.classLink(class))
	}
	if exists(o.Policy) {
		p.addNote("The policy " + o.Policy + " and the audit log are kept.")
	}
	p.noteCheckpoints(o.Policy)
	if !o.KeepBinaries {
		for _, name := range slices.Backward(binaries) {
			p.addRemove(o.binPath(name))
		}
		p.removeTree(o.libDir())
	}
	return p, p.checkFilesystems()
}

// removeTree plans to remove a directory, if it exists, after everything in it.
func (p *Plan) removeTree(dir string) {
	var paths []string
	// If the walk stops early, removing the directory that is not empty reports the problem.
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		paths = append(paths, path)
		return err
	})
	for _, path := range slices.Backward(paths) {
		p.addRemove(path)
	}
}
