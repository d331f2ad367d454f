package admission

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// makeStandIn makes an empty file for a container. It is on containerd's disk,
// where nothing bounds its size, so it must be mounted read-only.
func makeStandIn(bundle, name string) (*os.File, error) {
	path := filepath.Join(bundle, "work", name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	f, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	if err := f.Chmod(0o644); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// setSource gives a mount another source, which is pinned like any.
func (t *Result) setSource(mount int, path string) error {
	source, err := mounts.Open(path, false)
	if err != nil {
		return err
	}
	if old := t.sources[mount]; old != nil {
		_ = old.Close()
	}
	t.sources[mount] = source
	return nil
}

// addBind returns the index of a new mount that has no source yet.
func (t *Result) addBind(destination string, options ...string) int {
	t.Spec.Mounts = append(t.Spec.Mounts, specs.Mount{Type: "bind", Destination: destination, Options: append([]string{"bind", "nosuid", "nodev", "noexec"}, options...)})
	return len(t.Spec.Mounts) - 1
}

// HideDenied covers each denied program with an empty file that cannot run. It must be called before Prepare.
func (t *Result) HideDenied(bundle string) error {
	if len(t.Monitor.Hidden) == 0 {
		return nil
	}
	if err := t.rememberDenied(); err != nil {
		return err
	}
	cover, err := makeStandIn(bundle, "denied")
	if err != nil {
		return err
	}
	for _, program := range t.Monitor.Hidden {
		err = errors.Join(err, t.setSource(t.addBind(program, "ro"), cover.Name()))
	}
	return errors.Join(err, cover.Close())
}
