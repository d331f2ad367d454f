package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestComponentThroughCtrSeesOnlyItsMounts(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := componentHost(t, sharedDaemon(t), "default", "")
	mounts := newWasmMounts(t)
	id := newID()
	args := []string{
		"run", "--rm", "--runtime", runtimeName, "--runtime-config-path", h.policy, "--cgroup", cgroupRoot + "/" + id,
		"--mount", "type=bind,options=rbind:ro,dst=/in,src=" + mounts.in,
		"--mount", "type=bind,options=rbind,dst=/out,src=" + mounts.out,
		toolImage, id, "tool.wasm",
	}
	mounts.verify(t, h.ctr(nil, append(args, mounts.moduleArgs()...)...))
	admitted := h.auditRecords(id)[0]
	assert.Equal(t, []string{"component", "none"}, []string{admitted.Backend, admitted.Egress})
}

func TestComponentGetsItsProcess(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := componentHost(t, sharedDaemon(t), "default", "")
	// The last two variables and the image's ld.so.preload would each show on stderr if they reached the engine.
	variables := []string{"GREETING=hello, wörld", "LD_PRELOAD=/absent.so", "GODEBUG=inittrace=1"}
	c := h.newContainer(newID(), "",
		oci.WithProcessArgs("/tool.wasm", "args", "env=GREETING", "env=GODEBUG", "stdin", "read=/secret", "--help", "a b"),
		withImageFiles(t, "mkdir etc; echo /absent.so >etc/ld.so.preload"),
		oci.WithEnv(variables), bind(writeFile(t, t.TempDir()+"/secret", "secret"), "/secret"),
		editSpec(func(s *specs.Spec) { s.Linux.MaskedPaths = append(s.Linux.MaskedPaths, "/secret") }))
	c.start(c.ioCreator(strings.NewReader("input")))
	require.NoError(t, c.CloseIO(h.ctx, containerd.WithStdinCloser))
	const args = "/tool.wasm args env=GREETING env=GODEBUG stdin read=/secret --help a b\n"
	assert.Equal(t, result{stdout: args + "hello, wörld\ninittrace=1\ninput\n\n--help\na b\n"}, c.finish())

	assert.Equal(t, "written\nby the module\n", h.run("", moduleArgs("write=/note", "read=/note")).stdout)
	assert.Equal(t, "failed\n", h.run("", moduleArgs("write=/note"), oci.WithRootFSReadonly()).stdout)
	assert.Equal(t, "failed\n", h.run("", moduleArgs("write=/note"), oci.WithUIDGID(1000, 1000)).stdout)
	c = h.newContainer(newID(), "", moduleArgs("shown"), oci.WithTTY)
	assert.Equal(t, "shown\r\n", c.start(c.ioCreator(nil, cio.WithTerminal)).finish().stdout)
}

func TestComponentExitCodes(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := componentHost(t, sharedDaemon(t), "default", "")
	assert.Equal(t, result{}, h.run("", withComponent(t, minimalComponent(runSucceeds))))
	assert.Equal(t, result{code: 1}, h.run("", withComponent(t, minimalComponent(runFails))))
	assert.Equal(t, result{stdout: "before\n"}, h.run("", moduleArgs("before", "exit=0", "after")))
	assert.Equal(t, result{code: 255}, h.run("", moduleArgs("exit=255")))

	trapped := h.run("", withComponent(t, minimalComponent(runTraps)))
	assert.Equal(t, 134, trapped.code)
	assert.Contains(t, trapped.stderr, "unreachable")
	overflowed := h.run("", withComponent(t, minimalComponent(runRecurses)))
	assert.Equal(t, 134, overflowed.code)
	assert.Contains(t, overflowed.stderr, "call stack exhausted")
	// wasmtime catches this one as a SIGSEGV, which Go's own handler must not take.
	outOfBounds := h.run("", withComponent(t, minimalComponent(runReadsOutOfBounds)))
	assert.Equal(t, 134, outOfBounds.code)
	assert.Contains(t, outOfBounds.stderr, "out of bounds")
}

func TestComponentRunsJailedAndAnswersToTheTaskAPI(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := componentHost(t, sharedDaemon(t), "default", "")
	c := h.startIdle(moduleArgs("take=20", "spin"))
	procDir := fmt.Sprint("/proc/", c.Pid())
	for _, status := range must(filepath.Glob(procDir + "/task/*/status")) {
		for _, line := range []string{"Uid:\t65534\t65534\t65534\t", "NoNewPrivs:\t1", "Seccomp:\t2"} {
			assert.Contains(t, readFile(status), line)
		}
	}
	assert.Contains(t, readFile(procDir+"/cgroup"), cgroupRoot+"/"+c.ID())
	for _, kind := range []string{"mnt", "net", "pid", "ipc", "uts"} {
		assert.NotEqual(t, must(os.Readlink("/proc/self/ns/"+kind)), must(os.Readlink(procDir+"/ns/"+kind)))
	}
	used := c.usage()
	assert.Greater(t, used.memory, uint64(20*mib))
	assert.Positive(t, used.cpu)

	_, err := c.addExec("true", nil, nil)
	h.requireRefused("exec.wasm", err)
	require.NoError(t, c.task.Pause(h.ctx))
	assert.Equal(t, containerd.Paused, c.status())
	require.NoError(t, c.task.Resume(h.ctx))
	c.signal(syscall.SIGWINCH)
	eventually(t, "it to go on spinning", func() bool { return c.usage().cpu > used.cpu })
	c.signal(syscall.SIGTERM)
	assert.Equal(t, 143, c.finish().code)

	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGKILL} {
		c = h.startIdle(moduleArgs("idle"))
		c.signal(sig)
		assert.Equal(t, result{stdout: "ready\n", code: 128 + int(sig)}, c.finish())
	}

	c = h.startIdle(moduleArgs("idle"))
	require.NoError(t, c.task.Pause(h.ctx))
	c.killShim()
}

func TestComponentKeepsItsLimits(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := componentHost(t, sharedDaemon(t), "default", "limits = { memory = '96MiB', pids = 1 }")
	assert.Equal(t, result{stdout: "take\n"}, h.run("", moduleArgs("take=20")))
	c := h.newContainer(newID(), "", moduleArgs("take=500")).start(nil)
	assert.Equal(t, 137, c.finish().code)
	assert.Contains(t, h.exitRecord(c.ID()).Reason, "out of memory")

	h.withProfile("component", "limits.lifetime = '1s'")
	c = h.newContainer(newID(), "", moduleArgs("idle")).start(nil)
	assert.Equal(t, 137, c.finish().code)
	assert.Contains(t, h.exitRecord(c.ID()).Reason, "lifetime of")

	h.withProfile("component", limitsProfile)
	id := existingCgroup(t)
	h.newContainer(id, "", moduleArgs("idle")).requireLimitsFollowUpdates(cgroupDirs(id)...)
}

// The minimal component compiles at once, even under emulation, where this runs on cgroup v2.
func TestComponentIsThrottledAndKilled(t *testing.T) {
	h := newHost(t, sharedDaemon(t), "default").withProfile("component", "limits = { memory = '128MiB', cpus = 0.5 }")
	c := h.newContainer(newID(), "", withComponent(t, minimalComponent(runSpins))).start(nil)
	limits := limitsIn(cgroupDirs(c.ID())...)
	assert.Equal(t, []int64{128 * mib, 50_000}, []int64{limits.memory, limits.quota})
	throttled := func() (periods int) {
		for _, dir := range cgroupDirs(c.ID()) {
			_, rest, _ := strings.Cut(readFile(dir+"/cpu.stat"), "nr_throttled ")
			_, _ = fmt.Sscan(rest, &periods)
		}
		return periods
	}
	before := throttled()
	eventually(t, "the component to be throttled", func() bool { return throttled() > before })
	c.signal(syscall.SIGKILL)
	assert.Equal(t, 137, c.finish().code)

	c = h.newContainer(newID(), "", withComponent(t, minimalComponent(runFillsMemory))).start(nil)
	assert.Equal(t, 137, c.finish().code)
	assert.Contains(t, h.exitRecord(c.ID()).Reason, "out of memory")
}

func TestComponentIsMonitored(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err != nil {
		t.Skip("this kernel has no BTF, without which a component's connections and writes cannot be monitored")
	}
	inet := newFakeInternet(t)
	const monitor = "monitor = { events = ['exec', 'connect', 'write'], paths = ['/out'] }"
	h := componentHost(t, sharedDaemon(t), "default", egressProfile("allowlist")+monitor)
	c := inet.startComponent(h, bind(t.TempDir(), "/out"),
		oci.WithProcessArgs("/tool.wasm", "write=/elsewhere", "write=/out/new", "fetch=http://"+listedAddress+"/"))
	require.Equal(t, []string{"written", "written", "200 served"}, c.finish().lines(t))

	var events []string
	for _, r := range h.auditEvents(c.ID(), "exec", "connect", "write") {
		events = append(events, r.Event+" "+map[string]string{"exec": r.Program, "write": r.Path, "connect": r.Address}[r.Event])
	}
	assert.Equal(t, []string{"exec /tool.wasm", "write /out/new", "connect " + listedAddress}, events)
}

func TestComponentServesCommandsAndNothingElse(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("component", "")
	assert.Contains(t, h.requireCreateRefused("backend.none"), "/bin/sh is not a")

	for want, component := range map[string]string{
		"wasi:cli/run":         componentExporting("wasi:http/incoming-handler@0.2.0", runSucceeds),
		"example:host/secrets": componentImporting("example:host/secrets"),
		"/c.wasm":              minimalComponent(runSucceeds)[:40],
	} {
		assert.ErrorContains(t, h.newContainer(newID(), "", withComponent(t, component)).create(nil), want)
	}
	assert.ErrorContains(t, h.newContainer(newID(), "", oci.WithProcessArgs("/absent")).create(nil), "no such file")
	for _, version := range []string{"0.2.0", "0.2.6", "0.2.12"} {
		assert.Equal(t, result{}, h.run("", withComponent(t, componentExporting("wasi:cli/run@"+version, runSucceeds))), version)
	}
}

func TestComponentsModulesAndProgramsEachFindTheirBackend(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	needBackend(t, "gvisor")
	h := newHost(t, sharedDaemon(t), "default").withProfile("component", "")
	component := withComponent(t, minimalComponent(runSucceeds))
	module := withComponent(t, "\x00asm\x01\x00\x00\x00"+moduleWithStart("\x01"))
	h.requireCreateRefused("backend.none", module)

	h.editPolicy(`["component"]`, `["component", "wasm", "gvisor"]`)
	for backend, program := range map[string]oci.SpecOpts{"component": component, "wasm": module, "gvisor": oci.Compose()} {
		c := h.newContainer(newID(), "true", program).start(nil)
		assert.Equal(t, result{}, c.finish())
		assert.Equal(t, backend, h.auditRecords(c.ID())[0].Backend)
	}

	h.editPolicy(`["component", "wasm", "gvisor"]`, `["wasm", "gvisor"]`)
	assert.Contains(t, h.requireCreateRefused("backend.none", component), "component")
}

func TestComponentWithoutItsEngineIsRefusedWithAdvice(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("component", "")
	component := withComponent(t, minimalComponent(runSucceeds))
	doctor := func() result { return bulkhead("doctor", "--policy", h.policy, "--containerd-address", h.socket()) }
	assert.Regexp(t, `ok +backend component: .*libwasmtime.so.* ran a container`, doctor().stdout)

	dir := t.TempDir()
	shell(t, "echo 'int unrelated;' | gcc -shared -x c -o "+dir+"/other.so -")
	for path, want := range map[string]string{
		dir + "/absent.so":                   "[backend.none]",
		writeFile(t, dir+"/text.so", "text"): "text.so is not a shared library; correct backends.component.path",
		dir + "/other.so":                    "install the full C library of wasmtime",
	} {
		h.withProfile("component", withEngine(path))
		assert.ErrorContains(t, h.newContainer(newID(), "", component).create(nil), want)
		got := doctor()
		assert.Equal(t, 1, got.code, path)
		assert.Regexp(t, `wasmtime \d+ or later`, got.stdout, path)
	}

	// doctor looks on its own PATH, which here lacks the tests' library.
	h.withProfile("component", "")
	if len(glob("/usr/local/lib/libwasmtime.so", "/usr/lib*/libwasmtime.so")) == 0 {
		got := runCommand(nil, "env", "PATH=/usr/bin", binDir+"/bulkhead", "doctor", "--policy", h.policy)
		assert.Regexp(t, `libwasmtime.so is not installed\s+fix: get .*wasmtime/releases`, got.stdout)
	}
}

// A policy could give any name to a shim before bulkhead had a backend called component.
func TestComponentCanStillBeTheNameOfAnExternalShim(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	needBackend(t, "external")
	h := newHost(t, sharedDaemon(t), "default").
		withProfile("component", "[backends.component]\nshim = 'io.containerd.runc.v2'\nisolation = 'container'")
	c := h.startIdle()
	assert.Contains(t, readFile(fmt.Sprintf("/proc/%d/cmdline", parentOf(int(c.Pid())))), "containerd-shim-runc-v2")
	assert.Equal(t, result{stdout: "ran\n"}, c.exec("echo ran"))
}
