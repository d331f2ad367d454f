package policy

import (
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// RootFS stands for the container's root filesystem where a [Host] takes the
// index of one of the spec's mounts.
const RootFS = -1

// Host is how admission learns about the machine that the container would run on. A nil function answers as if paths
// contained no symlinks and everything worked.
type Host struct {
	// Source resolves the source of a bind mount, or root.path. The caller must
	// ensure that the container gets the very file described, even if the path changes afterwards.
	Source func(mount int) (Source, error)
	// Entry is lstat(2) on a path in that source. It must follow no symlink on the way.
	Entry func(mount int, path string) (Entry, error)
	// Interpreter returns the program named by the #! line of a file in that
	// source, or nothing.
	Interpreter func(mount int, path string) string
	// Module reports whether a file in that source is a WebAssembly module. It is asked only if Header returns nil.
	Module func(mount int, path string) bool
	// Header returns the first 8 or more bytes of a file in that source, or all of a shorter one. If it returns nil, the
	// file is taken to be neither a script nor a component.
	Header func(mount int, path string) []byte
	// WasmLayer returns the Wasm layer of the container's image. It is called only if the program is not among its files.
	WasmLayer func() WasmLayer
	// Locate resolves a path of the host, which need not exist.
	Locate func(path string) Location
	// Links returns the symlinks that Locate follows for a path, and the directories that it leaves by "..". Whoever can
	// replace one of them decides where the path leads.
	Links func(path string) []Location
	// Program describes a program of the host.
	Program func(path string) (Program, error)
	// Namespace describes the namespace at a path that the spec joins.
	Namespace func(ns specs.LinuxNamespace) (Namespace, error)
	// Backend says whether a backend works on the host, and what it can do.
	Backend func(Backend) BackendStatus
	// Layers returns the directories that a stacked filesystem, such as an
	// overlay, is made of. It returns none for a file on any other filesystem.
	Layers func(Location) ([]Layer, error)
	// VerifyLayers fails if the names of a stacked filesystem's layers no
	// longer lead to the files that it shows.
	VerifyLayers func(Location) error
	// File describes the file at a path that Locate has resolved.
	File func(path string) (File, error)
	// Drivers returns the names that /proc/devices has for a major number of character devices.
	Drivers func(major int64) []string
	// DeviceDriver returns the driver of the hardware behind a character device, or nothing if it has none. It fails with
	// [fs.ErrNotExist] if the host has no such device.
	DeviceDriver func(DeviceNumber) (string, error)
	// Cgroup describes what the spec's cgroupsPath names, which need not exist.
	Cgroup func(cgroupsPath string) (Cgroup, error)
	// NerdctlDataRoot returns the data_root of nerdctl's configuration file, or nothing.
	NerdctlDataRoot func() string
	// NerdctlLogConfig returns the log-config.json in nerdctl's directory for a container, or nothing if it has none.
	NerdctlLogConfig func(stateDir string) ([]byte, error)
	// DockerConfig returns the config.v2.json in Docker's directory for a container.
	DockerConfig func(containerDir string) ([]byte, error)
	// ServiceHomes returns the home directories of the accounts that Homes leaves out.
	ServiceHomes func() []string
	// DeniedBefore returns where a program that a rule denies led in an earlier run of the
	// container, or nothing. It fails if that file is no longer there.
	DeniedBefore func(program string) (string, error)

	// Protected cannot be mounted, in addition to the paths that are protected on every host.
	Protected []ProtectedPath
	// Homes are the users' home directories, which hold credentials.
	Homes []string
	// SearchPath is containerd's PATH.
	SearchPath []string
	// GPU is whether the host has one.
	GPU bool
	// ContainerdDirs are containerd's root and state directories.
	ContainerdDirs []string
	// InUserNamespace is whether the host is itself inside a user namespace.
	InUserNamespace bool
}

// ProtectedPath is a path that no workload may mount.
type ProtectedPath struct {
	Path string
	// What finishes the sentence "it is ...", as in "a runtime socket".
	What string
}

// Location is where a file really is. Two paths lead to the same file, even
// through a bind mount, when their Device and Inner are equal.
type Location struct {
	// Path is the file's path on the host, with no symlink in it.
	Path string
	// Device names the filesystem, and Inner is the path from its own root.
	Device, Inner string
	// FSType is the type of the filesystem.
	FSType string
	// Origin is the path of the same file through the widest mount of that
	// filesystem. It differs from Path when Path is in a bind mount.
	Origin string
}

// Source is what a bind mount would expose.
type Source struct {
	Location
	// Type is the file's type bits.
	Type fs.FileMode
	// Submounts are the mounts below it that would come along.
	Submounts []Location
}

// Layer is a directory whose files a stacked filesystem shows or writes.
type Layer struct {
	Location
	// Err is set if the layer's name could not be opened. Path is then that name, and may be relative.
	Err error
}

// File is a file of the host.
type File struct {
	// Type is the file's type bits.
	Type fs.FileMode
	// Links counts its hard links.
	Links uint32
	// Major and Minor are a device's numbers.
	Major, Minor int64
}

// Cgroup is a cgroup of the host. On cgroup v1 it stands for every hierarchy.
type Cgroup struct {
	HasProcesses, HasChildren bool
	// Inside is the ID of a container whose cgroup this one lies below, if there is one.
	Inside string
}

// Entry is one name in a container's files.
type Entry struct {
	Mode fs.FileMode
	// Target is what a symlink points to.
	Target string
}

// Program is a program of the host that a spec asks to have run.
type Program struct {
	// Path has no symlink in it.
	Path string
	// RootOnly is whether root alone can change the file.
	RootOnly bool
}

// Namespace is a namespace that exists on the host.
type Namespace struct {
	// Host is whether it is the host's own.
	Host bool
	// Users are the running bulkhead containers that are in it.
	Users []NamespaceUser
	// Foreign is whether it has no Users, and yet belongs to some process.
	Foreign bool
}

// NamespaceUser is a running container.
type NamespaceUser struct {
	Namespace, ID, PodID string
	// Fingerprint is that of the container's [Decision].
	Fingerprint string
}

// BackendStatus is what a backend can do on the host.
type BackendStatus struct {
	// Problem says why the backend does not work, and how to fix that.
	Problem string
	// Version is that of the backend's program, if it is known.
	Version string
	// PassedOver names another program on the host that would have been used, and says why it is not.
	PassedOver string
	// Egress lists the modes other than open that the backend can enforce.
	Egress []EgressMode
	// Events lists the monitor events that it can report.
	Events []string
	// AbsentArchitectures are the system call architectures that the kernel under the workload is known not to run.
	AbsentArchitectures []specs.Arch
}

// withDefaults returns a copy of h in which nil functions have their defaults. Drivers and NerdctlLogConfig stay nil,
// because their callers fall back on the spec.
func (h *Host) withDefaults(r *Request) *Host {
	var c Host
	if h != nil {
		c = *h
	}
	if c.Locate == nil {
		c.Locate = locateAsWritten
	}
	if c.Links == nil {
		c.Links = func(string) []Location { return nil }
	}
	if c.Source == nil {
		c.Source = func(mount int) (Source, error) { return Source{Location: c.Locate(r.SourcePath(mount))}, nil }
	}
	if c.Entry == nil {
		c.Entry = func(int, string) (Entry, error) { return Entry{}, fs.ErrNotExist }
	}
	if c.Interpreter == nil {
		c.Interpreter = func(int, string) string { return "" }
	}
	if c.Module == nil {
		c.Module = func(int, string) bool { return false }
	}
	if c.Header == nil {
		c.Header = func(int, string) []byte { return nil }
	}
	if c.Program == nil {
		c.Program = func(p string) (Program, error) { return Program{Path: path.Clean(p), RootOnly: true}, nil }
	}
	if c.Namespace == nil {
		c.Namespace = namespaceAsWritten
	}
	if c.Layers == nil {
		c.Layers = func(Location) ([]Layer, error) { return nil, nil }
	}
	if c.VerifyLayers == nil {
		c.VerifyLayers = func(Location) error { return nil }
	}
	if c.File == nil {
		c.File = func(string) (File, error) { return File{}, fs.ErrNotExist }
	}
	if c.DeviceDriver == nil {
		c.DeviceDriver = func(DeviceNumber) (string, error) { return "", fs.ErrNotExist }
	}
	if c.Cgroup == nil {
		c.Cgroup = func(string) (Cgroup, error) { return Cgroup{}, nil }
	}
	if c.NerdctlDataRoot == nil {
		c.NerdctlDataRoot = func() string { return "" }
	}
	if c.DockerConfig == nil {
		c.DockerConfig = func(string) ([]byte, error) { return nil, fs.ErrNotExist }
	}
	if c.ServiceHomes == nil {
		c.ServiceHomes = func() []string { return nil }
	}
	if c.DeniedBefore == nil {
		c.DeniedBefore = func(string) (string, error) { return "", nil }
	}
	if c.Backend == nil {
		c.Backend = func(Backend) BackendStatus {
			return BackendStatus{
				Egress: []EgressMode{EgressPublic, EgressAllowlist, EgressNone},
				Events: slices.Clone(reportedEvents),
			}
		}
	}
	return &c
}

// SourcePath returns the path on the host that a bind mount, or [RootFS], names.
// It is not cleaned: only the kernel knows where .. after a symlink leads.
func (r *Request) SourcePath(mount int) string {
	source := r.Spec.Root.Path
	if mount != RootFS {
		source = r.Spec.Mounts[mount].Source
	}
	if path.IsAbs(source) {
		return source
	}
	if r.Bundle == "" {
		return path.Join("/run/containerd", taskStateDir, r.Namespace, r.ID) + "/" + source
	}
	return r.Bundle + "/" + source
}

func locateAsWritten(p string) Location {
	p = path.Clean(p)
	if within(p, "/var/run") { // It is a symlink to /run.
		p = strings.TrimPrefix(p, "/var")
	}
	return Location{Path: p, Inner: p, Origin: p}
}

// namespaceAsWritten recognises the host's namespaces by the paths that clients use for them.
func namespaceAsWritten(ns specs.LinuxNamespace) (Namespace, error) {
	p := path.Clean(ns.Path)
	ofHostProcess := withinAny(p, []string{"/proc/1", "/proc/self", "/proc/thread-self"})
	return Namespace{Host: ofHostProcess || strings.HasSuffix(p, "/netns/default")}, nil
}

// in reports whether l is dir or lies under it, by whatever mount either was reached.
func (l Location) in(dir Location) bool { return l.Device == dir.Device && within(l.Inner, dir.Inner) }
