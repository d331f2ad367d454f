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

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
)

// trapStatus is the exit status of a module that traps. It is that of a native program that calls abort.
const trapStatus = 128 + int(unix.SIGABRT)

// module is a compiled module that is ready to run.
type module struct {
	engine wazero.Runtime
	code   wazero.CompiledModule
	// newlyCompiled is true if the code did not come from the cache, and is now in protocol.OutputDir.
	newlyCompiled bool
}

// compile uses the cached code if that is intact and was made by this engine for this CPU. Otherwise the engine fails
// to write to the read-only cache entry, and compile starts again with protocol.OutputDir.
func compile(binary []byte) (*module, error) {
	m, err := compileWithCache(cachedDir, binary)
	if err == nil {
		return m, nil
	}
	m, err = compileWithCache(protocol.OutputDir, binary)
	if err != nil {
		return nil, err
	}
	m.newlyCompiled = true
	// The shim is about to lower the memory limit to the container's own.
	debug.FreeOSMemory()
	return m, nil
}

func compileWithCache(cacheDir string, binary []byte) (*module, error) {
	// wazero would try to create a missing directory.
	if _, err := os.Stat(cacheDir); err != nil {
		return nil, err
	}
	cache, err := wazero.NewCompilationCacheWithDir(cacheDir)
	if err != nil {
		return nil, err
	}

	ctx := experimental.WithCompilationWorkers(context.Background(), runtime.GOMAXPROCS(0))
	config := wazero.NewRuntimeConfig().WithCompilationCache(cache).WithDebugInfoEnabled(false)
	engine := wazero.NewRuntimeWithConfig(ctx, config)
	code, err := engine.CompileModule(ctx, binary)
	if err != nil {
		return nil, err
	}

	if err := checkCommand(code); err != nil {
		return nil, err
	}
	if _, err := wasi.Instantiate(ctx, engine); err != nil {
		return nil, err
	}
	return &module{engine: engine, code: code}, nil
}

// checkCommand checks that code is a WASI command: it exports _start, and imports functions only from WASI preview 1.
func checkCommand(code wazero.CompiledModule) error {
	if code.ExportedFunctions()["_start"] == nil {
		return errors.New("it exports no _start")
	}
	for _, function := range code.ImportedFunctions() {
		from, name, _ := function.Import()
		if from != wasi.ModuleName {
			return fmt.Errorf("it imports %q from %q", name, from)
		}
	}
	return nil
}

// run calls the module's _start, and returns its exit status.
func (m *module) run(process *specs.Process) int {
	ctx := experimental.WithMemoryAllocator(context.Background(), experimental.MemoryAllocatorFunc(reserveMemory))
	_, err := m.engine.InstantiateModule(ctx, m.code, moduleConfig(process))
	if exit, ok := errors.AsType[*sys.ExitError](err); ok {
		// An exit status has 8 bits, so a code such as 256 would otherwise read as success.
		return int(min(exit.ExitCode(), 255))
	}
	if err != nil {
		printError(err)
		return trapStatus
	}
	return 0
}

// moduleConfig gives the module its arguments and environment, and the runner's stdio, clocks and root directory.
func moduleConfig(process *specs.Process) wazero.ModuleConfig {
	config := wazero.NewModuleConfig().
		WithArgs(process.Args...).
		WithStdin(os.Stdin).
		WithStdout(os.Stdout).
		WithStderr(os.Stderr).
		WithSysWalltime().
		WithSysNanotime().
		WithSysNanosleep().
		WithRandSource(rand.Reader).
		WithFSConfig(wazero.NewFSConfig().WithDirMount("/", "/"))
	if process.Cwd != "/" {
		// WASI has no working directory. Some runtimes, such as Go's, emulate one that starts at PWD.
		config = config.WithEnv("PWD", process.Cwd)
	}
	for _, entry := range process.Env {
		if name, value, ok := strings.Cut(entry, "="); ok && name != "" {
			config = config.WithEnv(name, value)
		}
	}
	return config
}
