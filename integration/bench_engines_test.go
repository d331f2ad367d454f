package integration

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/require"
)

// benchScript is a trivial TypeScript program. With an argument, it stays idle after it has printed.
const benchScript = `const greeting: string = "ready";
console.log(greeting);
if (Deno.args.length > 0) setInterval(() => {}, 3_600_000);
`

// stockDeno has the permissions that the v8 backend gives a script without a network.
var stockDeno = []string{
	"/bin/deno", "run", "--quiet", "--no-prompt", "--no-lock", "--cached-only",
	"--allow-read", "--allow-write", "--allow-env", "--allow-sys", "--deny-run", "--deny-ffi",
}

// engineBench has the programs that the backends are compared with.
type engineBench struct {
	// linux has the busybox image. scripts has one with Deno, benchScript and the MCP server, which v8 and its baseline share.
	linux, scripts *host
	// programs has the modules and components.
	programs string
}

func newEngineBench(b *testing.B) engineBench {
	e := engineBench{linux: benchHost(b), programs: b.TempDir()}
	shell(b, fmt.Sprintf("cd %s; cp tool.wasm tool.component.wasm idle.component.wasm %s", toolsDir, e.programs))
	writeFile(b, e.programs+"/exits.wasm", minimalComponent(runSucceeds))

	root := b.TempDir()
	require.NoError(b, os.Chmod(root, 0o755))
	writeFile(b, root+"/trivial/main.ts", benchScript)
	shell(b, fmt.Sprintf(`cd %s; cp -R %s/mcp-server/app .; install -D %s bin/deno
		for library in $(ldd bin/deno | grep -o '/[^ ]*'); do install -D $library .$library; done`, root, toolsDir, denoPath))
	e.scripts = new(*e.linux).withScriptImage(root)
	return e
}

func (e engineBench) program(backend string, args ...string) *container {
	return e.linux.withBackend(backend).newContainer(newID(), "", benchProgram(args...))
}

func (e engineBench) module(backend, file string, args ...string) *container {
	return e.linux.withBackend(backend).newContainer(newID(), "", bind(filepath.Join(e.programs, file), "/module", "ro"),
		benchProgram(append([]string{"/module"}, args...)...))
}

func (e engineBench) script(args ...string) *container {
	return e.scripts.withBackend("v8").newContainer(newID(), "", benchProgram(args...))
}

// stockScript runs Deno in a stock container as the v8 backend does: with the same flags, and no cache of compiled code.
func (e engineBench) stockScript(script string) *container {
	return e.scripts.withBackend("stock").newContainer(newID(), "",
		benchProgram(slices.Concat(stockDeno, []string{"--no-code-cache", script})...),
		oci.WithEnv([]string{"DENO_DIR=/dev/shm/deno", "DENO_EMIT_CACHE_MODE=disable", "DENO_NO_UPDATE_CHECK=1"}))
}

// stockScriptWithCache keeps Deno's caches in the root filesystem from one run to the next, as an image built with them would.
func (e engineBench) stockScriptWithCache(script string) *container {
	return e.scripts.withBackend("stock").newContainer(newID(), "", benchProgram(slices.Concat(stockDeno, []string{script})...),
		oci.WithEnv([]string{"DENO_DIR=/deno-cache", "DENO_NO_UPDATE_CHECK=1"}))
}

// firstWrite discards output, and closes its channel when the first arrives.
type firstWrite struct {
	once    sync.Once
	arrived chan struct{}
}

func (w *firstWrite) Write(p []byte) (int, error) {
	w.once.Do(func() { close(w.arrived) })
	return len(p), nil
}

// startAndAwaitOutput creates and starts a container, and returns as soon as its program has printed.
func (c *container) startAndAwaitOutput() *container {
	stdout := &firstWrite{arrived: make(chan struct{})}
	c.start(cio.NewCreator(cio.WithStreams(nil, stdout, io.Discard)))
	select {
	case <-stdout.arrived:
	case <-time.After(waitTimeout):
		require.FailNow(c.host, "the program printed nothing")
	}
	return c
}

// BenchmarkEngines compares the lives of components and scripts with those of stock containers, and every backend's start.
func BenchmarkEngines(b *testing.B) {
	e := newEngineBench(b)
	const trivial, server = "/trivial/main.ts", "/app/server.ts"
	lives := map[string]*container{
		"stock":            e.program("stock", "true"),
		"component":        e.module("component", "exits.wasm"),
		"component-python": e.module("component", "tool.component.wasm"),
		"stock-deno":       e.stockScript(trivial),
		"stock-deno+cache": e.stockScriptWithCache(trivial),
		"v8":               e.script(trivial),
		// The server loads the SDK, finds its stdin closed, and exits.
		"stock-mcp":       e.stockScript(server),
		"stock-mcp+cache": e.stockScriptWithCache(server),
		"v8-mcp":          e.script(server),
	}
	starts := map[string]*container{
		"stock":            e.program("stock", "echo", "ready"),
		"runc":             e.program("runc", "echo", "ready"),
		"gvisor":           e.program("gvisor", "echo", "ready"),
		"external":         e.program("external", "echo", "ready"),
		"wasm-go":          e.module("wasm", "tool.wasm", "ready"),
		"v8":               e.script(trivial),
		"component-python": e.module("component", "tool.component.wasm", "ready"),
		"component":        e.module("component", "idle.component.wasm"),
	}

	round := func(lifeTimes, startTimes samples) {
		// The pauses let the kernel and the last shim finish their teardown, which must not be charged to the next.
		for name, c := range lives {
			time.Sleep(20 * time.Millisecond)
			lifeTimes.time(name, c.runLifecycle)
		}
		for name, c := range starts {
			time.Sleep(20 * time.Millisecond)
			startTimes.time(name, func() { c.startAndAwaitOutput() })
			_ = c.Kill(c.host.ctx, syscall.SIGKILL) // Most have exited already.
			c.finish()
		}
	}
	round(samples{}, samples{}) // This fills the caches.
	lifeTimes, startTimes := samples{}, samples{}
	for b.Loop() {
		round(lifeTimes, startTimes)
	}

	const title = "NewTask to Delete, p50, ms"
	lifeTimes.show(title, 50, "stock", "component", "component-python")
	lifeTimes.show(title, 50, "stock-deno", "v8", "stock-deno+cache")
	lifeTimes.show(title, 50, "stock-mcp", "v8-mcp", "stock-mcp+cache")
	startTimes.show("NewTask to first output, p50, ms", 50,
		"stock", "runc", "gvisor", "external", "wasm-go", "v8", "component", "component-python")
}

// BenchmarkEnginesMemory measures each of many idle sandboxes, as BenchmarkScale does. That leaves out a Linux program's
// own memory, but a module's or a script's is part of its engine's.
func BenchmarkEnginesMemory(b *testing.B) {
	e := newEngineBench(b)
	sleeper := func(backend string) func() *container {
		return func() *container { return e.program(backend, "sleep", "100000").start(cio.NullIO) }
	}
	kinds := []struct {
		name  string
		start func() *container
	}{
		{"stock", sleeper("stock")},
		{"runc", sleeper("runc")},
		{"gvisor", sleeper("gvisor")},
		{"external", sleeper("external")},
		{"wasm-go", func() *container { return e.module("wasm", "tool.wasm", "idle").startAndAwaitOutput() }},
		{"v8", func() *container { return e.script("/trivial/main.ts", "idle").startAndAwaitOutput() }},
		{"component", func() *container { return e.module("component", "idle.component.wasm").startAndAwaitOutput() }},
		{"component-python", func() *container {
			return e.module("component", "tool.component.wasm", "idle").startAndAwaitOutput()
		}},
	}

	size := scaled(manySandboxes, fewSandboxes)
	memory := samples{}
	var names []string
	for b.Loop() {
		names = nil
		for _, kind := range kinds {
			kind.start().remove() // The one that compiles is not typical.
			f := &fleet{before: processes()}
			for range size {
				f.idle = append(f.idle, kind.start())
			}
			f.growTo(size)
			memory.add(kind.name, f.pssOfEach())
			f.remove()
			names = append(names, kind.name)
		}
	}
	memory.show(fmt.Sprintf("PSS of each of %d idle, MiB", size), 50, names...)
}

// BenchmarkVMEngines has Firecracker's start and memory, measured as those of the other backends are, in an emulated host.
func BenchmarkVMEngines(b *testing.B) {
	e := engineBench{linux: emulatedHost(b)}
	names := []string{"stock", "firecracker"}
	startTimes, memory := samples{}, samples{}
	e.program("firecracker", "true").runLifecycle() // The first run makes the snapshot.
	for b.Loop() {
		for _, name := range names {
			time.Sleep(time.Second)
			c := e.program(name, "echo", "ready")
			startTimes.time(name, func() { c.startAndAwaitOutput() })
			c.finish()
		}
	}
	for _, name := range names {
		f := &fleet{before: processes()}
		for range fewSandboxes {
			f.idle = append(f.idle, e.program(name, "sleep", "100000").start(cio.NullIO))
		}
		f.growTo(fewSandboxes)
		memory.add(name, f.pssOfEach())
		f.remove()
	}
	startTimes.show("NewTask to first output, p50, ms", 50, names...)
	memory.show(fmt.Sprintf("PSS of each of %d idle, MiB", fewSandboxes), 50, names...)
}
