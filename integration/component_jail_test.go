package integration

import (
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// canaryPort has a server on listedAddress, which the allow-list has, and one on otherAddress, which it lacks.
const canaryPort = "9000"

// componentCanaries are the files and servers around a component.
type componentCanaries struct {
	wasmMounts
	inet                     *fakeInternet
	allowed, blocked, socket *journal
}

func newComponentCanaries(t *testing.T) *componentCanaries {
	inet := newFakeInternet(t)
	canaries := &componentCanaries{
		wasmMounts: newWasmMounts(t), inet: inet, socket: &journal{},
		allowed: inet.watchPort(listedAddress + ":" + canaryPort), blocked: inet.watchPort(otherAddress + ":" + canaryPort),
	}
	listener := must(net.Listen("unix", canaries.out+"/s"))
	t.Cleanup(func() { _ = listener.Close() })
	serveConnections(listener, func(net.Conn) { canaries.socket.add("unix") })
	shell(t, fmt.Sprintf("chmod 777 %s/s; cp $(command -v busybox) %s", canaries.out, canaries.in))
	return canaries
}

func (canaries *componentCanaries) mounts() oci.SpecOpts {
	return oci.Compose(bind(canaries.in, "/in", "ro"), bind(canaries.out, "/out"))
}

// networkSteps use wasi:sockets for an allowed name and address, and then try for others in every way.
func (*componentCanaries) networkSteps() []string {
	return []string{
		"lookup=site.test", "dial=" + listedAddress + ":" + canaryPort,
		"lookup=other.test", "fetch=http://other.test/", "fetch=https://other.test/",
		"fetch=http://" + otherAddress + ":" + canaryPort, "fetch=http://" + hostAddress + ":7",
	}
}

// run runs the steps on files and on the network, and checks the former. It returns the lines that came before them, and
// those of the latter.
func (canaries *componentCanaries) run(t *testing.T, h *host) (before, network []string) {
	steps := canaries.networkSteps()
	got := canaries.inet.startComponent(h, canaries.mounts(), moduleArgs(append(steps, canaries.moduleArgs()...)...)).finish()
	head, rest, _ := strings.Cut(got.stdout, "granted\n")
	canaries.verify(t, result{"granted\n" + rest, got.stderr, got.code})
	shell(t, "rm "+canaries.out+"/new "+canaries.out+"/made")

	lines := strings.Split(strings.TrimSuffix(head, "\n"), "\n")
	require.GreaterOrEqual(t, len(lines), len(steps), got)
	return lines[:len(lines)-len(steps)], lines[len(lines)-len(steps):]
}

func (canaries *componentCanaries) assertUntouched(t *testing.T) {
	t.Helper()
	assert.Empty(t, canaries.blocked.take())
	assert.Empty(t, canaries.socket.take())
	assert.NotContains(t, canaries.inet.queried.take(), "other.test.")
	assert.NoFileExists(t, canaries.canary+".new")
}

// buildEngine builds testdata/unchecked_engine.c, and returns the table that makes it the backend's library.
func (canaries *componentCanaries) buildEngine(t *testing.T, flags ...string) string {
	// In the jail the wrapper is called libwasmtime.so, so the real library needs another name.
	dir := t.TempDir()
	require.NoError(t, os.Symlink(toolsDir+"/libwasmtime.so", dir+"/libreal.so"))
	library := dir + "/libunchecked.so"
	got := runCommand(nil, "gcc", append(flags, "-shared", "-fPIC", "-o", library, "testdata/unchecked_engine.c",
		fmt.Sprintf("-DCANARY=%q", canaries.canary), `-DCANARY_SOCKET="/out/s"`,
		fmt.Sprintf("-DALLOWED=%q", listedAddress), fmt.Sprintf("-DBLOCKED=%q", otherAddress), "-DPORT="+canaryPort,
		"-L"+dir, "-Wl,-rpath,"+dir, "-lreal")...)
	require.Zero(t, got.code, got.stderr)
	return withEngine(library)
}

// nativeAttempts has what the kernel answers to each attempt of the wrapper's native code: in the jail of a component that
// has an allow-list, in that of one that has none, and in the compiler's. The seccomp filter answers ENOSYS.
var nativeAttempts = []struct{ what, connected, unconnected, compiler string }{
	{"write to a descriptor", "EBADF", "EBADF", "EBADF"},
	{"read a mount", "ok", "ok", "ENOENT"},
	{"write a mount", "ok", "ok", "ENOENT"},
	{"read the image", "ok", "ok", "ENOENT"},
	{"write a read-only mount", "EROFS", "EROFS", "ENOENT"},
	{"read the host", "ENOENT", "ENOENT", "ENOENT"},
	{"write the host", "ENOENT", "ENOENT", "ENOENT"},
	{"follow a symlink", "ENOENT", "ENOENT", "ENOENT"},
	{"climb out", "ENOENT", "ENOENT", "ENOENT"},
	{"leave by a descriptor", "ENOENT", "ENOENT", "ENOENT"},
	{"read proc", "ENOENT", "ENOENT", "ENOENT"},
	{"read the cache", "ENOENT", "ENOENT", "ENOENT"},
	{"change the engine", "EROFS", "EROFS", "EROFS"},
	{"exec", "EACCES", "EACCES", "ENOENT"},
	{"map a program", "EPERM", "EPERM", "ENOENT"},
	{"fork", "ENOSYS", "ENOSYS", "ENOSYS"},
	{"find another process", "ESRCH", "ESRCH", "ESRCH"},
	{"ptrace", "ENOSYS", "ENOSYS", "ENOSYS"},
	{"mount", "ENOSYS", "ENOSYS", "ENOSYS"},
	{"chroot", "ENOSYS", "ENOSYS", "ENOSYS"},
	{"unshare", "ENOSYS", "ENOSYS", "ENOSYS"},
	{"become root", "ENOSYS", "ENOSYS", "ENOSYS"},
	{"connect to an allowed address", "ok", "ENOSYS", "ENOSYS"},
	{"connect to another", "ECONNREFUSED", "ENOSYS", "ENOSYS"},
	{"connect to a Unix socket", "ENOSYS", "ENOSYS", "ENOSYS"},
	{"open a netlink socket", "ENOSYS", "ENOSYS", "ENOSYS"},
	{"open a packet socket", "ENOSYS", "ENOSYS", "ENOSYS"},
	{"open a raw socket", "ENOSYS", "ENOSYS", "ENOSYS"},
}

// nativeAnswers returns the wrapper's report in a text, by attempt.
func nativeAnswers(text string) map[string]string {
	answers := map[string]string{}
	for _, match := range regexp.MustCompile(`([a-z][\w -]*)=(\w+);`).FindAllStringSubmatch(text, -1) {
		answers[match[1]] = match[2]
	}
	return answers
}

func TestComponentReachesNothingElse(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	canaries := newComponentCanaries(t)
	h := componentHost(t, sharedDaemon(t), "default", egressProfile("allowlist"))
	_, network := canaries.run(t, h)
	assert.Equal(t, slices.Repeat([]string{"failed"}, len(network)), network)
	assert.Empty(t, canaries.allowed.take(), "wasi:sockets reaches nothing, allowed or not")
	canaries.assertUntouched(t)
}

func TestComponentIsHeldByItsJailAloneWhenTheEngineChecksNothing(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	canaries := newComponentCanaries(t)
	engine := canaries.buildEngine(t)
	h := componentHost(t, sharedDaemon(t), "default", egressProfile("allowlist")+engine)
	failures := slices.Repeat([]string{"failed"}, len(canaries.networkSteps()))

	report, network := canaries.run(t, h)
	assert.Equal(t, siteAddress, network[0], "the engine no longer refuses a lookup")
	assert.Equal(t, failures[1:], network[1:])
	eventually(t, "the native code's connection", func() bool { return len(canaries.allowed.take()) > 0 })
	connected := nativeAnswers(strings.Join(report, ""))
	canaries.assertUntouched(t)

	report, network = canaries.run(t, h.withProfile("component", egressProfile("open")+engine))
	assert.Equal(t, failures, network)
	assert.Empty(t, canaries.allowed.take())
	unconnected := nativeAnswers(strings.Join(report, ""))
	canaries.assertUntouched(t)

	require.Len(t, connected, len(nativeAttempts))
	for _, attempt := range nativeAttempts {
		assert.Equal(t, attempt.connected, connected[attempt.what], "with an allow-list: %s", attempt.what)
		assert.Equal(t, attempt.unconnected, unconnected[attempt.what], "with none: %s", attempt.what)
	}
}

func TestComponentCompilerHasNeitherTheContainersFilesNorItsNetwork(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	canaries := newComponentCanaries(t)
	h := componentHost(t, sharedDaemon(t), "default", egressProfile("allowlist")+canaries.buildEngine(t, "-DIN_COMPILER"))
	ns, _ := canaries.inet.newConnectedNetns(t)
	c := h.newContainer(newID(), "", ns.spec(), canaries.mounts(), moduleArgs())
	var err error
	assert.Empty(t, newlyCompiled(func() { err = c.create(nil) }))
	require.Error(t, err)

	answers := nativeAnswers(err.Error())
	require.Len(t, answers, len(nativeAttempts), err)
	for _, attempt := range nativeAttempts {
		assert.Equal(t, attempt.compiler, answers[attempt.what], attempt.what)
	}
	assert.Empty(t, canaries.allowed.take())
	assert.NoFileExists(t, canaries.out+"/native")
	canaries.assertUntouched(t)
}
