package launcher

import (
	"debug/elf"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/opentree"
)

// engineDir is the host path of the directory that becomes protocol.EngineDir. It is on the launcher's own tmpfs.
type engineDir string

func engineDirIn(scratch string) engineDir { return engineDir(filepath.Join(scratch, "engine")) }

// hostPath returns where a file of protocol.EngineDir is before the jail is entered.
func (d engineDir) hostPath(name string) string { return filepath.Join(string(d), filepath.Base(name)) }

func (d engineDir) write(name string, content []byte) error {
	return os.WriteFile(d.hostPath(name), content, 0o444) //nolint:gosec // The engine runs as another user.
}

// bind mounts a host file in the directory, read-only and executable. It does nothing if the name is taken.
func (d engineDir) bind(source, name string) error {
	if _, err := os.Lstat(d.hostPath(name)); err == nil {
		return nil
	}
	tree, err := opentree.Clone(source, false)
	if err != nil {
		return err
	}
	defer tree.Close()
	if err := tree.RestrictToCode(); err != nil {
		return err
	}
	return tree.AttachNew(d.hostPath(name))
}

// addProgram adds a host program under a name, with its dynamic loader and its shared libraries. It also adds those of the
// plug-ins, which the program will open by itself. It returns the start of the command line that runs it in the jail.
func (d engineDir) addProgram(program, name string, plugins ...string) ([]string, error) {
	if err := d.bind(program, name); err != nil {
		return nil, err
	}
	loader, err := loaderOf(program)
	if err != nil || loader == "" {
		return []string{name}, err
	}

	if err := d.bind(loader, loader); err != nil {
		return nil, err
	}
	for _, object := range append(plugins, program) {
		if err := d.addLibraries(loader, object); err != nil {
			return nil, err
		}
	}
	// Run by its own name, the program would get the image's loader and libraries.
	return []string{filepath.Join(protocol.EngineDir, filepath.Base(loader)), "--library-path", protocol.EngineDir, name}, nil
}

// loaderOf returns the ELF interpreter of a program, or "" if it is statically linked.
func loaderOf(program string) (string, error) {
	file, err := elf.Open(program)
	if err != nil {
		return "", fmt.Errorf("read %s: %w", program, err)
	}
	defer file.Close()
	for _, segment := range file.Progs {
		if segment.Type == elf.PT_INTERP {
			name, err := io.ReadAll(segment.Open())
			return strings.TrimRight(string(name), "\x00"), err
		}
	}
	return "", nil
}

// resolverLibraries are what glibc before 2.34 opens to look up a host name.
var resolverLibraries = []string{"libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2"}

// addLibraries adds the shared libraries of a program or a library. Only the loader knows where all hosts keep them.
func (d engineDir) addLibraries(loader, object string) error {
	list := exec.Command(loader, "--list", object) //nolint:noctx // The shim kills the whole PID namespace.
	list.Env = []string{}
	output, err := list.CombinedOutput()
	if err != nil {
		return fmt.Errorf("list the libraries of %s: %w: %s", object, err, strings.TrimSpace(string(output)))
	}

	// A line is like "libm.so.6 => /lib/libm.so.6 (0x00007f9fed6ae000)".
	for line := range strings.Lines(string(output)) {
		name, rest, _ := strings.Cut(strings.TrimSpace(line), " => ")
		path, _, found := strings.Cut(rest, " (0x")
		if !found {
			continue
		}
		if err := d.bind(path, name); err != nil {
			return err
		}
		if name == "libc.so.6" {
			for _, library := range resolverLibraries {
				_ = d.bind(filepath.Join(filepath.Dir(path), library), library)
			}
		}
	}
	return nil
}

// clone returns a read-only copy of the directory and its mounts, to attach in a jail.
func (d engineDir) clone() (*opentree.Tree, error) {
	tree, err := opentree.Clone(string(d), true)
	if err != nil {
		return nil, err
	}
	return tree, tree.SetReadOnly()
}
