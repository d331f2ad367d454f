package admission

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// addExtraMounts carries out the decision's Submounts and ReadOnlyInSpec. Each source is opened within one that was
// checked, and pinned like any other. It must come after pinSources, since the root has to be the first pin.
func (r *Result) addExtraMounts(containerDir string) error {
	if len(r.Submounts)+len(r.ReadOnlyInSpec) == 0 {
		return nil
	}
	view, err := r.view()
	if err != nil {
		return err
	}
	if _, err := r.ensurePins(containerDir); err != nil {
		return err
	}

	for _, submount := range r.Submounts {
		if err := r.addSubmount(view, submount); err != nil {
			return fmt.Errorf("mount the submount %s: %w", submount.Path, err)
		}
	}
	for _, p := range r.ReadOnlyInSpec {
		if err := r.addReadOnlyPath(view, p); err != nil {
			return fmt.Errorf("make %s read-only: %w", p, err)
		}
	}
	return nil
}

func (r *Result) addSubmount(view *mounts.View, submount policy.Submount) error {
	destination := path.Join(r.Spec.Mounts[submount.Mount].Destination, submount.Path)
	if mount, _ := view.Locate(destination); mount != submount.Mount {
		return nil // A later mount hides it.
	}
	source, err := r.sources[submount.Mount].OpenInside(submount.Path)
	if isMissing(err) {
		return nil
	}
	if err != nil {
		return err
	}
	defer source.Close()

	// A directory above it may have been renamed since, so that the path leads to a file of the read-only mount itself.
	if !source.IsMountRoot() || source.ReadOnly() {
		return nil
	}
	return r.addExtraMount(submount.Mount, source, destination, "rw")
}

func (r *Result) addReadOnlyPath(view *mounts.View, p string) error {
	destination, err := view.Resolve(p)
	if err != nil {
		return err
	}
	mount, inner := view.Locate(destination)
	switch {
	case inner == "/" && mount == policy.RootFS:
		r.Spec.Root = new(*r.Spec.Root)
		r.Spec.Root.Readonly = true
		return nil
	case inner == "/":
		r.Spec.Mounts[mount].Options = withAccess(r.Spec.Mounts[mount].Options, "ro")
		return nil
	case r.sources[mount] == nil:
		return r.skipMissing(destination)
	}

	source, err := r.sources[mount].OpenInside(inner)
	if isMissing(err) {
		return r.skipMissing(destination)
	}
	if err != nil {
		return err
	}
	defer source.Close()
	return r.addExtraMount(mount, source, destination, "ro")
}

// isMissing reports whether an error of OpenInside means that there is no file or directory to mount.
func isMissing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, fs.ErrInvalid)
}

// skipMissing ignores a read-only path that does not exist, as runc does, unless the runtime is about to create it.
func (r *Result) skipMissing(destination string) error {
	for _, m := range r.Spec.Mounts {
		if strings.HasPrefix(m.Destination, destination+"/") {
			return fmt.Errorf("it would exist only as a parent of the mount %s; add the directory to the image", m.Destination)
		}
	}
	return nil
}

// addExtraMount mounts source with the options and ID mappings of the mount that it is part of. access is ro or rw.
func (r *Result) addExtraMount(parent int, source *mounts.Source, destination, access string) error {
	pin, err := r.pins.Add(source, false)
	if err != nil {
		return err
	}
	mount := specs.Mount{Type: "bind", Options: []string{"rbind"}}
	if parent != policy.RootFS {
		mount = r.Spec.Mounts[parent]
	}
	mount.Source = pin
	mount.Destination = destination
	mount.Options = withAccess(mount.Options, access)
	r.ExtraMounts = append(r.ExtraMounts, policy.ExtraMount{Mount: mount, After: parent})
	return nil
}

// withAccess returns a copy of options that has access in place of ro and rw.
func withAccess(options []string, access string) []string {
	isAccess := func(option string) bool { return option == "ro" || option == "rw" || option == "rrw" }
	return append(slices.DeleteFunc(slices.Clone(options), isAccess), access)
}
