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

func TestV8ScriptGetsItsProcess(t *testing.T) {
	h := v8Host(t, "")
	c := h.newContainer(newID(), "",
		scriptArgs("two words", "--allow-all", "--", "--help", "env=GREETING", "cwd", "hostname", "stdin", "stderr=warning",
			"terminal", "write=note", "read=/work/note", "worker=cwd", "thread=cwd", "exit=7"),
		oci.WithEnv([]string{"GREETING=hello"}), oci.WithProcessCwd("/work"), oci.WithHostname("tool"))
	c.start(c.ioCreator(strings.NewReader("input")))
	require.NoError(t, c.CloseIO(h.ctx, containerd.WithStdinCloser))
	assert.Equal(t, result{
		stdout: "two words\n--allow-all\n--\n--help\nhello\n/work\ntool\ninput\nok\nfalse\nok\nby the script\n/work\n/work\n",
		stderr: "warning\n",
		code:   7,
	}, c.finish())
	admitted := h.auditRecords(c.ID())[0]
	assert.Equal(t, []string{"v8", "none"}, []string{admitted.Backend, admitted.Egress})

	thrown := h.run("", scriptArgs("throw=on purpose"))
	assert.Equal(t, 1, thrown.code)
	assert.Contains(t, thrown.stderr, "Error: on purpose")
	assert.Contains(t, thrown.stderr, "script.ts")
}

func TestV8ScriptGetsATerminal(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := v8Host(t, "")
	keyboard, typed, err := os.Pipe()
	require.NoError(t, err)
	defer keyboard.Close()
	defer typed.Close()
	c := h.newContainer(newID(), "", scriptArgs("await", "terminal", "idle"), oci.WithTTY)
	c.start(c.ioCreator(keyboard, cio.WithTerminal)).awaitOutput("ready\r\n")
	require.NoError(t, c.Resize(h.ctx, 100, 30))
	must(typed.WriteString("\n"))
	c.awaitOutput(`{"columns":100,"rows":30}` + "\r\nready")

	// Until Deno catches SIGINT, the kernel drops it, as for the init of any container.
	eventually(t, "Deno to catch SIGINT", func() bool { return catches(c.Pid(), syscall.SIGINT) })
	const controlC = "\x03"
	must(typed.WriteString(controlC))
	assert.Equal(t, 130, c.wait())
	assert.True(t, strings.HasPrefix(c.stdout.String(), "ready"), "Deno prints nothing of its own: %s", c.stdout.String())
}

func catches(pid uint32, sig syscall.Signal) bool {
	_, rest, _ := strings.Cut(readFile(fmt.Sprintf("/proc/%d/status", pid)), "SigCgt:")
	var mask uint64
	must(fmt.Sscanf(rest, "%x", &mask))
	return mask&(1<<(sig-1)) != 0
}

func TestV8ScriptUsesItsMountsAsItsUser(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := v8Host(t, "")
	mounts := newWasmMounts(t)
	private := writeFile(t, mounts.in+"/private", "root's")
	require.NoError(t, os.Chmod(private, 0o600))
	granted := oci.Compose(bind(mounts.in, "/in", "ro"), bind(mounts.out, "/out"),
		oci.WithMounts([]specs.Mount{{Type: "tmpfs", Source: "tmpfs", Destination: "/tmp", Options: []string{"mode=1777"}}}))
	ownerOf := func(name string) uint32 { return must(os.Stat(mounts.out + name)).Sys().(*syscall.Stat_t).Uid }

	h.runScriptSteps([]scriptStep{
		{"user", "65534:0"},
		{"read=/in/private", "root's"},
		{"write=/out/first", "ok"},
		{"write=/in-the-image", "ok"},
		{"temp", "ok"},
	}, granted)
	assert.EqualValues(t, 65534, ownerOf("/first"))

	h.runScriptSteps([]scriptStep{
		{"user", "1000:1000"},
		{"read=/in/file", "granted"},
		{"read=/in/private", "failed: PermissionDenied.*"},
		{"write=/out/second", "ok"},
		{"write=/in-the-image", "failed: PermissionDenied.*"},
	}, granted, oci.WithUIDGID(1000, 1000))
	assert.EqualValues(t, 1000, ownerOf("/second"))

	h.runScriptSteps([]scriptStep{
		{"write=/in-the-image", "failed: .*Read-only.*"},
		{"read=/in/file", ""},
		{"read=/in/private", "failed: PermissionDenied.*"},
		{"temp", "ok"},
	}, granted, oci.WithRootFSReadonly(), oci.WithCapabilities(nil), oci.WithMaskedPaths([]string{"/in/file"}))
}

func TestV8RunsWhatOrdinaryPackagesUse(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("v8", allowing("site.test:443"))
	root := t.TempDir()
	writeFile(t, root+"/etc/hosts", "127.0.0.1 localhost\n")
	writeFile(t, root+"/etc/passwd", "nobody:x:65534:65534::/:\n")
	writeFile(t, root+"/tmp/everyday.ts", readFile("testdata/everyday.ts"))
	got := h.withScriptImage(root).run("", oci.WithProcessArgs("/tmp/everyday.ts"), oci.WithEnv([]string{"TZ=Asia/Tokyo"}))
	assert.Equal(t, "done\n", got.stdout)
	assert.Empty(t, got.stderr)
}

func TestV8ServesScriptsAndNothingElse(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("v8", "")
	h.editPolicy(`["v8"]`, `["v8", "runc"]`)
	dir := t.TempDir()
	program := func(name, text string) oci.SpecOpts {
		require.NoError(t, os.Chmod(writeFile(t, filepath.Join(dir, name), text), 0o755))
		return oci.Compose(bind(dir, "/app", "ro"), oci.WithProcessCwd("/app"), oci.WithProcessArgs("/app/"+name))
	}
	runsOn := func(backend string, opts ...oci.SpecOpts) {
		t.Helper()
		c := h.newContainer(newID(), "echo ran", opts...).start(nil)
		assert.Equal(t, result{stdout: "ran\n"}, c.finish())
		assert.Equal(t, backend, h.auditRecords(c.ID())[0].Backend)
	}

	const prints = "console.log('ran')"
	runsOn("v8", program("module.mjs", "await 0;"+prints))
	runsOn("v8", program("common.cjs", "require('node:fs');"+prints))
	runsOn("v8", program("found.js", prints), oci.WithProcessArgs("found.js"), oci.WithEnv([]string{"PATH=/app"}))
	// Deno must take neither of these names for a flag or a URL.
	runsOn("v8", program("--version=.ts", prints), oci.WithProcessArgs("./--version=.ts"))
	runsOn("v8", program("data:odd #1?%41.ts", prints), oci.WithProcessArgs("./data:odd #1?%41.ts"))
	runsOn("runc", program("shell.js", "#!/bin/sh\necho ran"))
	runsOn("runc")

	assert.Contains(t, h.requireCreateRefused("backend.none", annotate("io.bulkhead.backend", "v8")), "/bin/sh is not")
	assert.Contains(t, h.requireCreateRefused("backend.none", annotate("io.bulkhead.backend", "runc"),
		program("tool.ts", prints)), "use v8")
	absent := h.newContainer(newID(), "", annotate("io.bulkhead.backend", "v8"), oci.WithProcessArgs("/absent.ts"))
	assert.ErrorContains(t, absent.create(nil), "no such file")

	broken := h.run("", program("broken.ts", "let let"))
	assert.Equal(t, 1, broken.code)
	assert.Contains(t, broken.stderr, "broken.ts")

	builtIn := newHost(t, sharedDaemon(t), "default")
	assert.Contains(t, builtIn.requireCreateRefused("backend.none", program("tool.ts", prints)), "v8")
}

func TestV8WithoutDenoIsRefusedAndDoctorSaysHowToGetIt(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := v8Host(t, "")
	doctor := func() result { return bulkhead("doctor", "--policy", h.policy, "--containerd-address", h.socket()) }
	// The trial's files must be readable by the jail's user, whatever the operator's umask is.
	got := runCommand(nil, "sh", "-c", `umask 077; exec bulkhead doctor --policy "$0" --containerd-address "$1"`,
		h.policy, h.socket())
	assert.Zero(t, got.code, got.stdout)
	assert.Regexp(t, "ok +backend v8: .* ran a container", got.stdout)

	absent := t.TempDir() + "/deno"
	h.withProfile("v8", fmt.Sprintf("[backends.v8]\npath = %q", absent))
	assert.Contains(t, h.requireCreateRefused("backend.none", scriptArgs()), absent)
	got = doctor()
	assert.Equal(t, 1, got.code)
	assert.Regexp(t, `problem +backend v8: .*\n +fix: .*backends.v8.path.*install Deno`, got.stdout)

	shell(t, "ln -s "+denoPath+" "+absent)
	assert.Equal(t, result{stdout: "ran\n"}, h.run("", scriptArgs("ran")), "the advice works")
}

func TestV8IsStillANameThatAPolicyCanGiveToAnotherShim(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	needBackend(t, "external")
	h := newHost(t, sharedDaemon(t), "default").
		withProfile("v8", "[backends.v8]\nshim = 'io.containerd.runc.v2'\nisolation = 'container'")
	c := h.startIdle()
	assert.Contains(t, readFile(fmt.Sprintf("/proc/%d/cmdline", parentOf(int(c.Pid())))), "containerd-shim-runc-v2")
	assert.Equal(t, result{stdout: "inside\n"}, c.exec("echo inside"))
	assert.Equal(t, "v8", h.auditRecords(c.ID())[0].Backend)
}

func TestV8ReadsALockFileAndCreatesNone(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := v8Host(t, "")
	project := t.TempDir()
	writeFile(t, project+"/src/main.ts", `import { x } from "dep"; console.log(x)`)
	writeFile(t, project+"/dep.ts", "export const x = 1")
	writeFile(t, project+"/deno.json", `{"imports": {"dep": "./dep.ts", "unused": "npm:unused@1"}}`)
	run := func() result {
		return h.run("", bind(project, "/project"), oci.WithProcessArgs("/project/src/main.ts"))
	}
	assert.Equal(t, result{stdout: "1\n"}, run())
	assert.NoFileExists(t, project+"/deno.lock")

	writeFile(t, project+"/deno.lock", `{"version": "999"}`)
	assert.Contains(t, run().stderr, "lockfile")
}
