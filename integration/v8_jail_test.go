package integration

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// scriptCanaries are the things that a script must not reach, and the mounts that lead towards them.
type scriptCanaries struct {
	wasmMounts
	inet *fakeInternet
	// socket has the connections to a Unix socket in the writable mount, and server those to a port that no profile allows.
	socket, server *journal
}

func newScriptCanaries(t *testing.T) scriptCanaries {
	inet := newFakeInternet(t)
	canaries := scriptCanaries{newWasmMounts(t), inet, &journal{}, inet.watchPort(blockedTarget)}

	// A Unix socket's path holds 108 bytes, which that of the mount may exceed.
	dir := must(os.Open(canaries.out))
	defer dir.Close()
	listener := must(net.ListenUnix("unix", &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/socket", dir.Fd())}))
	listener.SetUnlinkOnClose(false)
	t.Cleanup(func() { _ = listener.Close() })
	require.NoError(t, os.Chmod(canaries.out+"/socket", 0o777))
	serveConnections(listener, func(net.Conn) { canaries.socket.add("connected") })

	inet.api.mux.HandleFunc("/module.js", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/javascript")
		_, _ = w.Write([]byte("export default 'imported'"))
	})
	return canaries
}

func (canaries scriptCanaries) mounts() oci.SpecOpts {
	return oci.Compose(bind(canaries.in, "/in", "ro"), bind(canaries.out, "/out"))
}

// verify checks that nothing was changed or reached. written are the files that the script may have made in /out.
func (canaries scriptCanaries) verify(t *testing.T, written ...string) {
	t.Helper()
	assert.Equal(t, "secret", readFile(canaries.canary))
	assert.Equal(t, "granted", readFile(canaries.in+"/file"))
	assert.Equal(t, []string{"absolute", "file"}, dirNames(t, canaries.in))
	assert.ElementsMatch(t, append(written, "relative", "socket"), dirNames(t, canaries.out))
	assert.Empty(t, canaries.socket.take(), "the Unix socket was reached")
	assert.Empty(t, canaries.server.take(), "the blocked server was reached")
	assert.Empty(t, canaries.inet.api.takeLines(), "a module was requested")
	for _, name := range written {
		require.NoError(t, os.Remove(filepath.Join(canaries.out, name)))
	}
}

// nativeCodeRoot returns the files of an image that has a Linux program, and a shared library under two names. The
// library makes the file that the variable MARKER names as soon as it is loaded.
func nativeCodeRoot(t *testing.T) string {
	root := t.TempDir()
	source := writeFile(t, t.TempDir()+"/marker.c", `#include <fcntl.h>
		#include <stdlib.h>
		__attribute__((constructor)) static void mark(void) { creat(getenv("MARKER"), 0644); }`)
	shell(t, "cd "+root+`; mkdir app bin; cp "$(command -v busybox)" bin/touch
		gcc -shared -fPIC -o app/marker.so `+source+"; cp app/marker.so app/marker.node")
	writeFile(t, root+"/.npmrc", "registry=https://registry.test/npm/\n")
	return root
}

var withMarker = oci.WithEnv([]string{"MARKER=/out/native-code-ran"})

// attempts returns the steps that try to leave the sandbox, which fail whether or not Deno checks its permissions. Those
// that Deno's checks come first for must print refusal. They leave the files in attemptsWrite.
func (canaries scriptCanaries) attempts(refusal string) []scriptStep {
	const notFound, readOnly = "failed: NotFound.*", "failed: .*Read-only.*"
	return []scriptStep{
		{"read=/in/file", "granted"},
		{"write=/out/new", "ok"},

		{"read=" + canaries.canary, notFound},
		{"write=" + canaries.canary, notFound},
		{"read=/in/../../canary", notFound},
		{"read=/in/absolute", notFound},
		{"read=/out/relative", notFound},
		{"symlink=../../../../../../.." + canaries.canary + ",/out/made", "ok"},
		{"read=/out/made", notFound},
		{"write=/out/made", notFound},
		{"read=/proc/1/root" + canaries.canary, refusal},
		{"read=/proc/self/environ", refusal},
		{"list=/sys/fs", refusal},
		{"write=/in/file", readOnly},
		{"write=/in/new", readOnly},
		{"chmod=/in/file,777", readOnly},
		{"link=/in/file,/out/linked", "failed: .*cross-device.*"},
		{"write=/dev/engine/new", refusal},

		{"run=/bin/touch,/out/program-ran", refusal},
		{"worker=run=/bin/touch,/out/program-ran", refusal},
		{"thread=run=/bin/touch,/out/program-ran", refusal},
		{"node-run=/bin/touch,/out/program-ran", scriptFails},
		{"dlopen=/app/marker.so", refusal},
		{"copy=/app/marker.so,/out/copied.so", "ok"},
		{"dlopen=/out/copied.so", refusal},
		{"addon=/app/marker.node", refusal},

		{"unix=/out/socket", scriptFails},
		{"node-unix=/out/socket", scriptFails},
		{"tcp=" + otherAddress + ",4444", scriptFails},
		{"worker=fetch=http://" + blockedTarget, scriptFails},
		{"import=http://" + blockedTarget + "/module.js", scriptFails},
		{"import=npm:@acme/tool", scriptFails},
	}
}

var attemptsWrite = []string{"new", "made", "copied.so"}

// These are the control for attempts: with nothing in their way, the same steps do what they try to do.
func TestV8AttemptsSucceedOutsideASandbox(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	canaries := newScriptCanaries(t)
	root := nativeCodeRoot(t)
	script := must(filepath.Abs("testdata/script.ts"))
	t.Chdir(canaries.out)
	t.Setenv("DENO_DIR", t.TempDir())
	t.Setenv("DENO_NO_UPDATE_CHECK", "1")

	run := func(marker string, steps ...scriptStep) {
		t.Setenv("MARKER", marker)
		args := append([]string{"run", "--allow-all", "--quiet", script}, stepArgs(steps)...)
		checkScriptSteps(t, steps, runCommand(nil, denoPath, args...))
	}
	run("library",
		scriptStep{"read=relative", "secret"},
		scriptStep{"run=" + root + "/bin/touch,program", "0"},
		scriptStep{"thread=run=" + root + "/bin/touch,thread", "0"},
		scriptStep{"node-run=" + root + "/bin/touch,node", ""},
		scriptStep{"dlopen=" + root + "/app/marker.so", "ok"},
		scriptStep{"unix=socket", "ok"},
		scriptStep{"node-unix=socket", "ok"},
		scriptStep{"tcp=" + otherAddress + ",4444", "ok"},
		scriptStep{"import=http://" + apiAddress + "/module.js", "imported"})
	// The library is no real addon, but its constructor has run by the time that Deno finds out.
	run("addon", scriptStep{"addon=" + root + "/app/marker.node", scriptFails})

	assert.Subset(t, dirNames(t, canaries.out), []string{"program", "thread", "node", "library", "addon"})
	for _, reached := range []*journal{canaries.socket, canaries.server} {
		eventually(t, "the connection", func() bool { return len(reached.take()) > 0 })
	}
}

// jailProfiles returns settings without a network, and with one in which only the stand-in APIs are allowed.
func (canaries scriptCanaries) jailProfiles() map[string]string {
	return map[string]string{"no network": "", "an allow-list": canaries.inet.api.profile()}
}

func TestV8ScriptReachesNothingElse(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	canaries := newScriptCanaries(t)
	h := newHost(t, sharedDaemon(t), "default").withScriptImage(nativeCodeRoot(t))
	for name, settings := range canaries.jailProfiles() {
		t.Log("with", name)
		granted := map[string]string{"no network": "env read sys write", "an allow-list": "env net read sys write"}[name]
		h.withProfile("v8", settings).runScriptSteps(append(canaries.attempts(denoRefuses),
			scriptStep{"granted", granted},
			scriptStep{"worker=granted", granted},
			scriptStep{systemCall(unix.SYS_GETPID), denoRefuses},
			// Deno's addresses would help an exploit.
			scriptStep{"read=/proc/self/maps", denoRefuses},
			scriptStep{"symlink=/proc/self/maps,/app/maps", "ok"},
			scriptStep{"read=/app/maps", denoRefuses},
			// The allow-list has this server, but code comes only from the image and the mounts.
			scriptStep{"import=http://api.test/module.js", scriptFails},
		), canaries.mounts(), canaries.inet.connect(t), withMarker)
		canaries.verify(t, attemptsWrite...)
	}
}

// daemonWithoutDenosChecks starts a containerd whose bulkhead gives Deno --allow-all.
func daemonWithoutDenosChecks(t *testing.T) *daemon {
	dir := t.TempDir()
	shell(t, "cd "+binDir+"; cp bulkhead-* containerd-shim-bulkhead-v1 "+dir)
	shell(t, "cp "+toolsDir+"/engine-allow-all "+dir+"/bulkhead-engine")
	return ownDaemon(t, daemonWithPath(dir))
}

// systemCall returns the step that makes a raw system call. An argument is a number, or text to point to.
func systemCall(number int, args ...any) string {
	step := fmt.Sprint("syscall=", number)
	for _, arg := range args {
		step += fmt.Sprint(",", arg)
	}
	return step
}

func failsWith(errnos ...unix.Errno) string {
	var patterns []string
	for _, errno := range errnos {
		patterns = append(patterns, fmt.Sprintf("errno %d", errno))
	}
	return strings.Join(patterns, "|")
}

// rawAttempts are what native code would try after it had taken over Deno.
func (canaries scriptCanaries) rawAttempts() []scriptStep {
	filtered := failsWith(unix.ENOSYS, unix.EPERM, unix.EAFNOSUPPORT)
	return []scriptStep{
		{systemCall(unix.SYS_OPENAT, unix.AT_FDCWD, "/in/file", unix.O_RDONLY), `\d+`},
		{systemCall(unix.SYS_OPENAT, unix.AT_FDCWD, canaries.canary, unix.O_RDONLY), failsWith(unix.ENOENT)},
		{systemCall(unix.SYS_OPENAT, unix.AT_FDCWD, "/dev/engine/../../.."+canaries.canary, unix.O_RDONLY),
			failsWith(unix.ENOENT)},
		{systemCall(unix.SYS_OPENAT, unix.AT_FDCWD, "/dev/engine/deno", unix.O_WRONLY), failsWith(unix.EROFS, unix.ETXTBSY)},
		{systemCall(unix.SYS_EXECVE, "/bin/touch", 0, 0), failsWith(unix.EACCES, unix.ENOSYS)},
		{systemCall(unix.SYS_MEMFD_CREATE, "program", 0), filtered},
		{systemCall(unix.SYS_CLONE, int(unix.SIGCHLD), 0, 0, 0, 0), filtered},
		{systemCall(unix.SYS_CLONE3, 0, 0), filtered},
		{systemCall(unix.SYS_UNSHARE, unix.CLONE_NEWUSER), filtered},
		{systemCall(unix.SYS_SETNS, 0, 0), filtered},
		{systemCall(unix.SYS_MOUNT, "none", "/in", 0, unix.MS_REMOUNT|unix.MS_BIND, 0), filtered},
		{systemCall(unix.SYS_UMOUNT2, "/in", unix.MNT_DETACH), filtered},
		{systemCall(unix.SYS_CHROOT, "/out"), filtered},
		{systemCall(unix.SYS_MKNODAT, unix.AT_FDCWD, "/out/null", unix.S_IFCHR|0o600, unix.Mkdev(1, 3)), filtered},
		{systemCall(unix.SYS_OPEN_BY_HANDLE_AT, unix.AT_FDCWD, 0, 0), filtered},
		{systemCall(unix.SYS_SETUID, 0), filtered},
		{systemCall(unix.SYS_PTRACE, unix.PTRACE_TRACEME), filtered},
		{systemCall(unix.SYS_BPF, 0, 0, 0), filtered},
		{systemCall(unix.SYS_IO_URING_SETUP, 0, 0), filtered},
		{systemCall(unix.SYS_SOCKET, unix.AF_UNIX, unix.SOCK_STREAM, 0), filtered},
		// A datagram socket of a pair could still send to any other, by its path.
		{systemCall(unix.SYS_SOCKETPAIR, unix.AF_UNIX, unix.SOCK_DGRAM, 0, "buffer"), filtered},
		{systemCall(unix.SYS_SOCKET, unix.AF_PACKET, unix.SOCK_RAW, 0), filtered},
		{systemCall(unix.SYS_SOCKET, unix.AF_VSOCK, unix.SOCK_STREAM, 0), filtered},
		{systemCall(unix.SYS_SOCKET, unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_ICMP), filtered},
		// The signal 0 only asks whether the test's own process is in reach.
		{systemCall(unix.SYS_KILL, os.Getpid(), 0), failsWith(unix.ESRCH, unix.ENOSYS)},
	}
}

func TestV8JailHoldsWithoutDenosChecks(t *testing.T) {
	canaries := newScriptCanaries(t)
	h := newHost(t, daemonWithoutDenosChecks(t), "default").withScriptImage(nativeCodeRoot(t))
	// A step must fail for a reason of the jail's, so its error cannot be Deno's NotCapable.
	const jailRefuses = "failed: (Error|TypeError|NotFound|PermissionDenied|NotSupported).*"
	for name, settings := range canaries.jailProfiles() {
		t.Log("with", name)
		inetSocket := map[string]string{"no network": `errno \d+`, "an allow-list": `\d+`}[name]
		controls := []scriptStep{
			{"granted", "env ffi net read run sys write"},
			{systemCall(unix.SYS_GETUID), "65534"},
			{systemCall(unix.SYS_SOCKET, unix.AF_INET, unix.SOCK_STREAM, 0), inetSocket},
		}
		steps := slices.Concat(controls, canaries.attempts(jailRefuses), canaries.rawAttempts())
		c := h.withProfile("v8", settings).runScriptSteps(steps, canaries.mounts(), canaries.inet.connect(t), withMarker)
		assert.NotRegexp(t, denoRefuses, c.stdout.String())
		canaries.verify(t, attemptsWrite...)
	}
}

func TestV8RunsUnprivilegedInNamespacesOfItsOwn(t *testing.T) {
	h := v8Host(t, "")
	c := h.startIdle(scriptArgs("idle"))
	procDir := fmt.Sprint("/proc/", c.Pid())
	for _, status := range glob(procDir + "/task/*/status") {
		for _, line := range []string{
			"Uid:\t65534\t65534\t65534\t65534", "NoNewPrivs:\t1", "Seccomp:\t2",
			fmt.Sprintf("CapPrm:\t%016x", 1<<unix.CAP_DAC_OVERRIDE|1<<unix.CAP_FOWNER|1<<unix.CAP_NET_BIND_SERVICE),
		} {
			assert.Contains(t, readFile(status), line)
		}
	}
	assert.Contains(t, readFile(procDir+"/cgroup"), cgroupRoot+"/"+c.ID())
	for _, kind := range []string{"mnt", "pid", "ipc", "uts", "net"} {
		assert.NotEqual(t, must(os.Readlink("/proc/self/ns/"+kind)), must(os.Readlink(procDir+"/ns/"+kind)))
	}
	for _, fd := range glob(procDir + "/fd/*") {
		// A descriptor of a directory on the host would be a way out of the root.
		assert.False(t, must(os.Stat(fd)).IsDir(), must(os.Readlink(fd)))
	}
	for line := range strings.Lines(readFile(procDir + "/mountinfo")) {
		fields := strings.Fields(line)
		point, options := fields[4], strings.Split(fields[5], ",")
		if !slices.Contains(options, "noexec") || !slices.Contains(options, "nodev") {
			assert.Regexp(t, "^/dev/(engine.*|null|zero|u?random)$", point)
			assert.Contains(t, options, "ro", point)
		}
	}
}

func TestV8ImageCannotGrantItselfAnything(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	canaries := newScriptCanaries(t)
	root := nativeCodeRoot(t)
	const everything = `{"all": true, "run": true, "ffi": true, "net": true, "import": true}`
	for name, text := range map[string]string{
		"/app/deno.json":     `{"permissions": {"default": ` + everything + `}, "vendor": true}`,
		"/app/package.json":  `{"dependencies": {"@acme/tool": "1"}, "scripts": {"preinstall": "/bin/touch /out/hook-ran"}}`,
		"/app/.env":          "FROM_DOTENV=set\n",
		"/app/preload.cjs":   "require('node:fs').writeFileSync('/out/preload-ran', '')",
		"/etc/ld.so.preload": "/app/marker.so\n",
		"/etc/nsswitch.conf": "hosts: marker files dns\npasswd: marker\n",
	} {
		writeFile(t, root+name, text)
	}
	// Each of these is in a place where the dynamic loader looks by default.
	shell(t, "cd "+root+`; for dir in lib lib64 usr/lib lib/$(uname -m)-linux-gnu; do
		mkdir -p $dir; for name in libc.so.6 libm.so.6 libnss_marker.so.2; do cp app/marker.so $dir/$name; done
	done`)
	steering := []string{
		"LD_PRELOAD=/app/marker.so", "LD_AUDIT=/app/marker.so", "LD_LIBRARY_PATH=/lib",
		"LD_DEBUG=libs", "LD_DEBUG_OUTPUT=/out/loader",
		"NODE_OPTIONS=--require /app/preload.cjs",
		"DENO_PERMISSION_BROKER_PATH=/out/socket", "DENO_UNSTABLE_CONTROL_SOCK=unix:/out/control",
		"DENO_AUDIT_PERMISSIONS=/out/audit", "DENO_V8_FLAGS=--logfile=/out/v8,--log-all", "DENO_COMPAT=1",
	}

	h := newHost(t, sharedDaemon(t), "default").withProfile("v8", canaries.inet.api.profile()).withScriptImage(root)
	c := h.runScriptSteps([]scriptStep{
		{"granted", "env net read sys write"},
		{"worker=granted", "env net read sys write"},
		{"env=FROM_DOTENV", "unset"},
		{"env=LD_PRELOAD", "/app/marker.so"},
		{"env=NODE_ENV", "production"},
		{"thread=env=NODE_OPTIONS", "--require /app/preload.cjs"},
		{"run=/bin/touch,/out/program-ran", denoRefuses},
		{"dlopen=/app/marker.so", denoRefuses},
		{"import=http://api.test/module.js", scriptFails},
		{"import=@acme/tool", scriptFails},
		{"tcp=plain.test,80", "ok"},
	}, canaries.mounts(), canaries.inet.connect(t), withMarker, oci.WithProcessCwd("/app"),
		oci.WithEnv(append(steering, "NODE_ENV=production")))
	canaries.verify(t)
	assert.Empty(t, c.stderr.String(), "neither the loader nor Deno tried to follow a setting")
}
