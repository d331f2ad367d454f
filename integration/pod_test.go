package integration

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func podAnnotations(kind, pod string) oci.SpecOpts {
	return oci.WithAnnotations(map[string]string{
		"io.kubernetes.cri.container-type": kind, "io.kubernetes.cri.sandbox-id": pod,
		"io.kubernetes.cri.sandbox-namespace": "team",
	})
}

// newPod makes a pause container, with no task yet.
func (h *host) newPod(opts ...oci.SpecOpts) *container {
	id := newID()
	return h.newContainer(id, "exec sleep 1000", podAnnotations("sandbox", id), oci.Compose(opts...))
}

// startPod starts a pause container.
func (h *host) startPod(opts ...oci.SpecOpts) *container { return h.newPod(opts...).start(nil) }

func joinNamespaceOf(c *container, kind specs.LinuxNamespaceType, name string) oci.SpecOpts {
	return oci.WithLinuxNamespace(specs.LinuxNamespace{Type: kind, Path: fmt.Sprintf("/proc/%d/ns/%s", c.Pid(), name)})
}

// inPod is what CRI adds to the spec of a pod's later container.
func inPod(pause *container) oci.SpecOpts {
	return oci.Compose(podAnnotations("container", pause.ID()),
		joinNamespaceOf(pause, specs.NetworkNamespace, "net"), joinNamespaceOf(pause, specs.IPCNamespace, "ipc"),
		joinNamespaceOf(pause, specs.UTSNamespace, "uts"))
}

func TestAPodHasOneShimAndOneNetwork(t *testing.T) {
	onEachBackendIn(t, "k8s.io", "", func(t *testing.T, h *host) {
		pause, volume := h.startPod(), t.TempDir()
		server := h.newContainer(newID(), "echo served >/data/index.html; httpd -p 127.0.0.1:8080 -h /data; "+runForever,
			inPod(pause), bind(volume, "/data")).start(nil)
		server.awaitOutput("ready")
		assert.Equal(t, pause.shimPid(), server.shimPid())
		assert.Equal(t, "served\n", readFile(volume+"/index.html"))
		assert.Equal(t, result{stdout: "served\n", code: 6},
			h.run("wget -qO- http://127.0.0.1:8080/; exit 6", inPod(pause)))
		assert.Equal(t, result{stdout: "inside\n"}, server.exec("echo inside"))
		assert.Positive(t, server.usage().memory)

		unstarted := h.newContainer(newID(), "echo ran", inPod(pause))
		require.NoError(t, unstarted.create(nil))
		unstarted.signal(syscall.SIGKILL)
		assert.Equal(t, result{code: 137}, unstarted.finish())

		server.signal(syscall.SIGKILL)
		assert.Equal(t, 137, server.finish().code)
		assert.Equal(t, containerd.Running, pause.status())
	})
}

func TestAnExitInASharedPIDNamespaceKillsOnlyTheContainersChildren(t *testing.T) {
	onEachBackendIn(t, "k8s.io", "", func(t *testing.T, h *host) {
		pause := h.startPod()
		shared := oci.Compose(inPod(pause), joinNamespaceOf(pause, specs.PIDNamespace, "pid"))
		assert.Equal(t, result{code: 3}, h.run("sleep 2000 & exit 3", shared))
		processes := h.run("ps -o args", shared).stdout
		assert.Contains(t, processes, "sleep 1000")
		assert.NotContains(t, processes, "sleep 2000")
	})
}

func TestAPodKeepsThePolicyThatItStartedWith(t *testing.T) {
	onEachBackendIn(t, "k8s.io", "", func(t *testing.T, h *host) {
		pause := h.startPod()
		writeFile(t, h.policy, "version = 1\nbroken")
		assert.Equal(t, result{stdout: "ran\n"}, h.run("echo ran", inPod(pause)))
		refusal := h.requireCreateRefused("pod.mismatch", inPod(pause), annotate("io.bulkhead.traits", "generated-code"))
		assert.Contains(t, refusal, "set io.bulkhead.traits=generated-code on the pod")
		h.requireCreateRefused("policy.invalid")
	})
}

func TestAKilledPodShimLeavesNothing(t *testing.T) {
	onEachBackendIn(t, "k8s.io", "", func(t *testing.T, h *host) {
		pause := h.startPod()
		app := h.startIdle(inPod(pause))
		app.killShim()
		pause.awaitCleanup()
		assert.Equal(t, "shim lost", h.exitRecord(pause.ID()).Reason)
		assert.Equal(t, "shim lost", h.exitRecord(app.ID()).Reason)
	})
}

func TestOnlyCRICanPutAContainerInAPod(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		victim := h.startPod()
		assert.NotEqual(t, victim.shimPid(), h.startIdle(podAnnotations("container", victim.ID())).shimPid())
	})
	newHost(t, sharedDaemon(t), "k8s.io").withProfile("runc", "").requireCreateRefused("pod.missing",
		podAnnotations("container", "no-such-pod"))
}

func TestAPodEndsWithTheLifetimeOfItsPauseContainer(t *testing.T) {
	lifetime := time.Duration(scaled(3, 40)) * time.Second
	onEachBackendIn(t, "k8s.io", "limits.lifetime = '"+lifetime.String()+"'", func(t *testing.T, h *host) {
		pause := h.startPod()
		// One that is never started has no lifetime of its own.
		app := h.newContainer(newID(), runForever, inPod(pause))
		require.NoError(t, app.create(nil))
		for _, c := range []*container{pause, app} {
			assert.Equal(t, 137, c.wait())
			assert.Equal(t, "lifetime of "+lifetime.String()+" exceeded", h.exitRecord(c.ID()).Reason)
		}
	})
}

func TestPortForwardOutlastsAShortageOfDescriptors(t *testing.T) {
	onEachBackendIn(t, "k8s.io", "", func(t *testing.T, h *host) {
		if h.usesHostKernel() {
			t.Skip("on runc, CRI reaches the pod's localhost without the shim")
		}
		ns := newNetns(t)
		pause := h.startPod(ns.spec())
		h.newContainer(newID(), "echo served >/tmp/index.html; httpd -p 127.0.0.1:8080 -h /tmp; "+runForever,
			inPod(pause)).start(nil).awaitOutput("ready")
		request := func() (conn net.Conn) {
			var err error
			inNetns(t, ns.path, func() { conn, err = net.Dial("tcp", "127.0.0.1:8080") })
			require.NoError(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			require.NoError(t, conn.SetDeadline(time.Now().Add(waitTimeout)))
			must(io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n"))
			return conn
		}

		var usual unix.Rlimit
		shim := pause.shimPid()
		require.NoError(t, unix.Prlimit(shim, unix.RLIMIT_NOFILE, nil, &usual))
		require.NoError(t, unix.Prlimit(shim, unix.RLIMIT_NOFILE, &unix.Rlimit{Max: usual.Max}, nil))
		request()
		time.Sleep(300 * time.Millisecond) // Give accept(2) time to fail with EMFILE.
		require.NoError(t, unix.Prlimit(shim, unix.RLIMIT_NOFILE, &usual, nil))

		status, err := bufio.NewReader(request()).ReadString('\n')
		require.NoError(t, err)
		assert.Contains(t, status, "200 OK")
	})
}
