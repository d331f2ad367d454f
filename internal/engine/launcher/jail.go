package launcher

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/jail"
	"github.com/bulkhead-runtime/bulkhead/internal/mountns"
	"github.com/bulkhead-runtime/bulkhead/internal/opentree"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs/rootspec"
)

// nobody is the user that takes the place of root. The wasm jail keeps root for access to files, but execve resets that ID.
const nobody = 65534

// rootCapabilities are those that a container's root keeps, if its spec has them. They let it use files and ports as root could.
var rootCapabilities = map[string]int{
	"CAP_DAC_OVERRIDE":     unix.CAP_DAC_OVERRIDE,
	"CAP_FOWNER":           unix.CAP_FOWNER,
	"CAP_NET_BIND_SERVICE": unix.CAP_NET_BIND_SERVICE,
}

// devices are the host's that a container gets.
var devices = []string{"/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"}

// loaderConfigs are the files with which an image could have the engine's libc load a library of its own.
var loaderConfigs = []string{"/etc/ld.so.preload", "/etc/nsswitch.conf"}

// withEngineMounts adds a mount point for each of the jail's own files. They must be made before the root becomes read-only.
func withEngineMounts(config *protocol.Config) rootspec.Files {
	files := config.Files
	tmpfs := func(destination string) rootspec.Mount {
		return rootspec.Mount{Destination: destination, ReadOnly: true, Options: []string{"mode=755"}}
	}
	if !slices.ContainsFunc(files.Mounts, func(m rootspec.Mount) bool { return m.Destination == "/dev" }) {
		dev := rootspec.Mount{Destination: "/dev", Options: []string{"mode=755", "size=64k"}}
		files.Mounts = slices.Insert(files.Mounts, 0, dev)
	}
	for _, device := range devices {
		files.Mounts = append(files.Mounts, rootspec.Mount{Source: device, Destination: device, ReadOnly: true})
	}
	files.Mounts = append(files.Mounts, tmpfs("/proc"), tmpfs(protocol.EngineDir))
	if config.Kind == protocol.Deno {
		files.Mounts = append(files.Mounts, rootspec.Mount{Destination: denoCache, Options: []string{"mode=1777", "size=64m"}})
	}
	files.MaskedPaths = append(files.MaskedPaths, loaderConfigs...)
	return files
}

// enterContainer makes the container's files the root, and confines the process.
func enterContainer(config *protocol.Config, dir engineDir) error {
	if config.Network {
		if err := setNetSysctls(config.Sysctl); err != nil {
			return err
		}
	}
	if err := enterRoot(config, dir); err != nil {
		return err
	}
	if config.Hostname != "" {
		if err := unix.Sethostname([]byte(config.Hostname)); err != nil {
			return os.NewSyscallError("sethostname", err)
		}
	}
	process := config.Process
	if err := jail.SetRlimits(process.Rlimits); err != nil {
		return err
	}
	if err := os.Chdir(process.Cwd); err != nil {
		return err
	}
	umask := uint32(0o022)
	if process.User.Umask != nil {
		umask = *process.User.Umask
	}
	unix.Umask(int(umask))

	user, capabilities := credentials(process)
	confined := jail.Jail{User: user, Capabilities: capabilities, KeepOnExec: true}
	confined.Syscalls, confined.Restricted = allowedSyscalls(config.Network && config.Program != "")
	return confined.Enter()
}

// setNetSysctls writes to the host's /proc, whose directory sys/net is that of the writer's own network namespace.
func setNetSysctls(sysctls map[string]string) error {
	for key, value := range sysctls {
		// This also leaves no ".." in the path.
		name := strings.ReplaceAll(key, ".", "/")
		if !strings.HasPrefix(name, "net/") {
			continue
		}
		if err := os.WriteFile("/proc/sys/"+name, []byte(value), 0); err != nil {
			return fmt.Errorf("set the sysctl %s: %w", key, err)
		}
	}
	return nil
}

// enterRoot changes the root, and then covers the mount points of withEngineMounts. No symlink can lead to the host by then.
func enterRoot(config *protocol.Config, dir engineDir) error {
	scratch := config.Files.Scratch
	proc, err := cloneProc(scratch, config.Kind == protocol.Deno)
	if err != nil {
		return err
	}
	trees := map[string]*opentree.Tree{"/proc": proc}
	if trees[protocol.EngineDir], err = dir.clone(); err != nil {
		return err
	}
	for _, device := range devices {
		if trees[device], err = opentree.Clone(device, false); err != nil {
			return err
		}
		// A device on a read-only mount can be written to, but its mode and its times cannot be changed.
		if err := trees[device].SetReadOnly(); err != nil {
			return err
		}
	}

	if err := mountns.PivotRoot(scratch + rootfs.ContainerDir); err != nil {
		return err
	}
	for target, tree := range trees {
		if err := tree.AttachFollow(target); err != nil {
			return fmt.Errorf("mount %s: %w", target, err)
		}
		_ = tree.Close()
	}
	return nil
}

// cloneProc returns a stand-in for /proc. For a component it is empty, since the component could read what is in it.
func cloneProc(scratch string, forDeno bool) (*opentree.Tree, error) {
	if err := os.Mkdir(scratch+"/proc", 0o755); err != nil {
		return nil, err
	}
	if forDeno {
		if err := addProcSelf(scratch + "/proc/self"); err != nil {
			return nil, err
		}
	}
	tree, err := opentree.Clone(scratch+"/proc", true)
	if err != nil {
		return nil, err
	}
	return tree, tree.SetReadOnly()
}

// addProcSelf makes a directory with the files of /proc/self that Deno needs, and none of its magic links. Deno panics
// without exe when a script asks for its path, and without maps when its parser asks pthread_getattr_np for the size of
// the stack. statm has the resident set size.
func addProcSelf(dir string) error {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	for _, name := range []string{"/maps", "/statm"} {
		if err := rootfs.BindReadOnly("/proc/self"+name, dir+name); err != nil {
			return err
		}
	}
	return os.Symlink(denoPath, dir+"/exe")
}

// credentials returns the engine's user, which is never root, and its capabilities.
func credentials(process *specs.Process) (user *jail.User, capabilities []int) {
	user = &jail.User{IDs: jail.IDs{UID: process.User.UID, GID: process.User.GID}, Groups: process.User.AdditionalGids}
	if user.UID != 0 {
		return user, nil
	}
	user.UID = nobody
	if process.Capabilities != nil {
		for _, name := range process.Capabilities.Effective {
			if capability, ok := rootCapabilities[name]; ok {
				capabilities = append(capabilities, capability)
			}
		}
	}
	return user, capabilities
}
