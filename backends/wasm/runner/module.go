package runner

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/experimental"
	wasi "github.com/tetratelabs/wazero/imports/wasi_snapshot_preview1"
	"github.com/tetratelabs/wazero/sys"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/orders"
)

// trapped is the status of a module that traps, as of a program that aborts.
const trapped = 128 + int(unix.SIGABRT)

type module struct {
	engine wazero.Runtime
	code   wazero.CompiledModule
	// compiled is whether the cache did not have it.
	compiled bool
}

// compile takes the cached code if it suits this engine and CPU and is whole.
// If not, the engine fails to write to the read-only cache, and starts again.
func compile(code []byte) (*module, error) {
	if m, err := compileWith(cachedDir, code); err == nil {
		return m, nil
	}
	m, err := compileWith(orders.Fresh, code)
	if err != nil {
		return nil, err
	}
	m.compiled = true
	debug.FreeOSMemory() // the container's own limit comes next
	return m, nil
}

func compileWith(cacheDir string, code []byte) (*module, error) {
	if _, err := os.Stat(cacheDir); err != nil {
		return nil, err
	}
	cache, err := wazero.NewCompilationCacheWithDir(cacheDir)
	if err != nil {
		return nil, err
	}
	ctx := experimental.WithCompilationWorkers(context.Background(), runtime.GOMAXPROCS(0))
	m := &module{engine: wazero.NewRuntimeWithConfig(ctx, wazero.NewRuntimeConfig().WithCompilationCache(cache).WithDebugInfoEnabled(false))}
	if m.code, err = m.engine.CompileModule(ctx, code); err != nil {
		return nil, err
	}
	if m.code.ExportedFunctions()["_start"] == nil {
		return nil, errors.New("it exports no _start")
	}
	for _, f := range m.code.ImportedFunctions() {
		if from, name, _ := f.Import(); from != wasi.ModuleName {
			return nil, fmt.Errorf("it imports %q from %q", name, from)
		}
	}
	_, err = wasi.Instantiate(ctx, m.engine)
	return m, err
}

func (m *module) run(p *specs.Process) int {
	config := wazero.NewModuleConfig().WithArgs(p.Args...).WithStdin(os.Stdin).WithStdout(os.Stdout).WithStderr(os.Stderr).
		WithSysWalltime().WithSysNanotime().WithSysNanosleep().WithRandSource(rand.Reader).
		WithFSConfig(wazero.NewFSConfig().WithDirMount("/", "/"))
	if p.Cwd != "/" {
		// WASI has no working directory. Go, for one, takes it from here.
		config = config.WithEnv("PWD", p.Cwd)
	}
	for _, entry := range p.Env {
		if name, value, ok := strings.Cut(entry, "="); ok && name != "" {
			config = config.WithEnv(name, value)
		}
	}
	ctx := experimental.WithMemoryAllocator(context.Background(), experimental.MemoryAllocatorFunc(reserve))
	_, err := m.engine.InstantiateModule(ctx, m.code, config)
	if exit, ok := errors.AsType[*sys.ExitError](err); ok {
		return int(min(exit.ExitCode(), 255)) // a failure must not wrap round to 0
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-wasm:", err)
		return trapped
	}
	return 0
}

// memory is a module's. All that it may grow to is reserved at once, so that
// growing copies nothing and only the pages in use count against the limit.
type memory []byte

func reserve(_, most uint64) experimental.LinearMemory {
	pages, _ := unix.Mmap(-1, 0, int(most), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE) //nolint:gosec // It is at most 4 GiB.
	return memory(pages)
}

func (m memory) Reallocate(size uint64) []byte {
	if size > uint64(len(m)) || unix.Mprotect(m[:size], unix.PROT_READ|unix.PROT_WRITE) != nil {
		return nil
	}
	return m[:size:size]
}

// Free leaves the memory to the end of the process.
func (memory) Free() {}
