// Package component is the backend for WASI 0.2 components. Each container is one jailed process of bulkhead-component,
// which loads the host's copy of wasmtime's C library.
package component

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/engine"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/solo"
	"github.com/bulkhead-runtime/bulkhead/internal/codecache"
	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	libraryName = "libwasmtime.so"
	installHint = "get the c-api archive of wasmtime 49 or later from https://github.com/bytecodealliance/wasmtime/releases, " +
		"and run install -m 644 lib/libwasmtime.so /usr/local/lib"
)

// libraryDirs are searched last.
var libraryDirs = []string{"/usr/local/lib", "/usr/lib64", "/usr/lib"}

type backend struct {
	engine.Engine
}

// New returns the component backend, with the default directories.
func New() backends.Backend {
	return NewWithDirs(backends.DefaultDirs())
}

// NewWithDirs returns the component backend, which keeps compiled components under dirs.Cache.
func NewWithDirs(dirs backends.Dirs) backends.Backend {
	cache := filepath.Join(dirs.Cache, "component")
	return backend{engine.Engine{Kind: protocol.Wasmtime, Dirs: dirs, Cache: cache, Ignores: isToOwnRelay}}
}

// isToOwnRelay reports whether an event is the connection by which wasmtime hands a request to bulkhead-component.
func isToOwnRelay(event backends.Event) bool {
	return event.Kind == policy.EventConnect && event.Address.Addr() == protocol.RelayAddress
}

func (backend) Name() string { return policy.Component }

func (backend) Probe(_ context.Context, settings policy.Backend) (string, policy.BackendStatus) {
	library, problem := findLibrary(settings)
	if problem != "" {
		return "", policy.BackendStatus{Problem: problem}
	}
	return library, engine.Status(library, protocol.ComponentHost)
}

// findLibrary returns the policy's library, or else the first one on PATH, in bulkhead's lib directory or in libraryDirs.
func findLibrary(settings policy.Backend) (library, problem string) {
	if settings.Path != "" {
		if !oci.IsELF(settings.Path) {
			const fix = "correct backends.component.path in the policy, or " + installHint
			return "", settings.Path + " is not a shared library; " + fix
		}
		return settings.Path, ""
	}
	for _, dir := range slices.Concat(filepath.SplitList(os.Getenv("PATH")), oci.PackagedDirs(), libraryDirs) {
		if library := filepath.Join(dir, libraryName); filepath.IsAbs(library) && oci.IsELF(library) {
			return library, ""
		}
	}
	return "", libraryName + " is not installed; " + installHint
}

func (backend) Destroy(ctx context.Context, inst *backends.Instance) error {
	return solo.Destroy(ctx, inst)
}

// StaleCacheDirs implements [backends.CacheSweeper].
func (b backend) StaleCacheDirs() []string {
	return codecache.Cache{Dir: b.Cache}.StaleDrafts()
}
