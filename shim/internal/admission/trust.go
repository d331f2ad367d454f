package admission

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/trust"
)

// spareDirs are empty in most images.
var spareDirs = []string{"/mnt", "/media", "/srv"}

// MountTrustStore adds to r.Spec the mounts and the variables that make programs trust ca, a certificate in DER. It must
// be called before Prepare. The caller must call mounts.Unpin in the end, even if it fails.
func (r *Result) MountTrustStore(containerDir string, ca []byte) (*trust.Store, error) {
	view, err := r.view()
	if err != nil {
		return nil, err
	}
	destination, err := r.trustDestination(view)
	if err != nil {
		return nil, err
	}
	// This comes before Build, which can use up the view's lookups.
	hashedDir, _ := view.Resolve(trust.HashedDirs[0])

	store, err := trust.Build(ca, view, r.Spec.Process, destination)
	if err != nil {
		return nil, err
	}
	pins, err := r.ensurePins(containerDir)
	if err != nil {
		return nil, err
	}
	dir, err := pins.AddReadOnlyDir("trust", store.Files)
	if err != nil {
		return nil, err
	}
	if err := r.replaceSource(r.addBindMount(destination, "ro"), dir); err != nil {
		return nil, err
	}

	// A program that has lost its environment still finds the CA in OpenSSL's default directory.
	hashed := path.Join(hashedDir, store.HashedName)
	if slices.Contains(trust.HashedDirs, hashedDir) && r.canMountAt(view, hashed, unix.S_IFREG) {
		if err := r.replaceSource(r.addBindMount(hashed, "ro"), path.Join(dir, store.HashedName)); err != nil {
			return nil, err
		}
	}

	r.Spec.Process = new(*r.Spec.Process)
	r.Spec.Process.Env = store.Env.Apply(r.Spec.Process.Env)
	return store, nil
}

// trustDestination chooses where the container gets its trust store.
func (r *Result) trustDestination(view *mounts.View) (string, error) {
	if r.canMountAt(view, trust.Dir, unix.S_IFDIR) {
		return trust.Dir, nil
	}
	// gVisor's gofer makes each mount point in the root on the host, even one that a tmpfs will cover.
	hasGofer := r.Backend.Isolation == policy.IsolationSandbox && !r.OnHostKernel()
	if !hasGofer || !r.sources[policy.RootFS].ReadOnly() {
		return trust.FallbackDir, nil
	}
	for _, dir := range spareDirs {
		names, err := view.ReadDir(dir, 1)
		if err == nil && len(names) == 0 && r.canMountAt(view, dir, unix.S_IFDIR) {
			return dir, nil
		}
	}
	return "", fmt.Errorf("its root is on a read-only filesystem, and has no mount point for it; "+
		"make an empty directory %s in the root", spareDirs[0])
}

// view returns the files that the container will have.
func (r *Result) view() (*mounts.View, error) {
	root := r.sources[policy.RootFS]
	if root == nil {
		return nil, errNoRoot
	}
	view := mounts.NewView(root)
	for i, m := range r.Spec.Mounts {
		if !path.IsAbs(m.Destination) {
			return nil, fmt.Errorf("the destination %s has not been resolved", m.Destination)
		}
		view.Mount(path.Clean(m.Destination), r.sources[i])
	}
	return view, nil
}

// canMountAt reports whether the root has a mount point of the given type at destination, or the runtime can make one.
// It is false in any mount, since nothing may be made in a client's volume, and wherever the path has a symlink.
func (r *Result) canMountAt(view *mounts.View, destination string, fileType uint32) bool {
	if !view.InRoot(destination) {
		return false
	}
	root := r.sources[policy.RootFS]
	for p := destination; ; p = path.Dir(p) {
		stat, err := root.StatInside(p)
		switch {
		case errors.Is(err, fs.ErrNotExist) && p != "/":
			continue
		case err != nil:
			return false
		case p == destination:
			return stat.Mode&unix.S_IFMT == fileType
		}
		linux := r.Spec.Linux
		isOwnedInside := isMapped(linux.UIDMappings, stat.Uid) && isMapped(linux.GIDMappings, stat.Gid)
		return stat.Mode&unix.S_IFMT == unix.S_IFDIR && isOwnedInside && !root.ReadOnly()
	}
}

// isMapped reports whether a host ID exists in a user namespace. Its root has no rights over the files of any other.
func isMapped(mappings []specs.LinuxIDMapping, id uint32) bool {
	return len(mappings) == 0 || slices.ContainsFunc(mappings, func(m specs.LinuxIDMapping) bool {
		return id >= m.HostID && id-m.HostID < m.Size
	})
}
