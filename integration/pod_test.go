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
		"io.kubernetes.cri.container-type": kind, "io.kubernetes.cri.sandbox-id": pod, "io.kubernetes.cri.sandbox-namespace": "team",
	})
}

func (n *node) startPod(opts ...oci.SpecOpts) *box {
	id := newID()
	return n.define(id, "exec sleep 1000", podAnnotations("sandbox", id), oci.Compose(opts...)).start(nil)
}

func joining(b *box, kind specs.LinuxNamespaceType, name string) oci.SpecOpts {
	return oci.WithLinuxNamespace(specs.LinuxNamespace{Type: kind, Path: fmt.Sprintf("/proc/%d/ns/%s", b.Pid(), name)})
}

// inPod is what CRI adds to the spec of a pod's later container.
func inPod(pause *box) oci.SpecOpts {
	return oci.Compose(podAnnotations("container", pause.ID()),
		joining(pause, specs.NetworkNamespace, "net"), joining(pause, specs.IPCNamespace, "ipc"), joining(pause, specs.UTSNamespace, "uts"))
}

func TestAPodHasOneShimAndOneNetwork(t *testing.T) {
	inNamespace(t, "k8s.io", "", func(t *testing.T, n *node) {
		pause, volume := n.startPod(), t.TempDir()
		server := n.define(newID(), "echo served >/data/index.html; httpd -p 127.0.0.1:8080 -h /data; "+forever, inPod(pause), bind(volume, "/data")).start(nil)
		server.await("ready")
		assert.Equal(t, pause.shimPid(), server.shimPid())
		assert.Equal(t, "served\n", read(volume+"/index.html"))
		assert.Equal(t, result{stdout: "served\n", code: 6}, n.run("wget -qO- http://127.0.0.1:8080/; exit 6", inPod(pause)))
		assert.Equal(t, result{stdout: "inside\n"}, server.exec("echo inside"))
		assert.Positive(t, server.usage().memory)

		unstarted := n.define(newID(), "echo ran", inPod(pause))
		require.NoError(t, unstarted.create(nil))
		unstarted.signal(syscall.SIGKILL)
		assert.Equal(t, result{code: 137}, unstarted.finish())

		server.signal(syscall.SIGKILL)
		assert.Equal(t, 137, server.finish().code)
		assert.Equal(t, containerd.Running, pause.status())
	})
}

func TestAContainerThatSharesItsPodsPIDsTakesOnlyItsOwnChildrenAlong(t *testing.T) {
	inNamespace(t, "k8s.io", "", func(t *testing.T, n *node) {
		pause := n.startPod()
		shared := oci.Compose(inPod(pause), joining(pause, specs.PIDNamespace, "pid"))
		assert.Equal(t, result{code: 3}, n.run("sleep 2000 & exit 3", shared))
		processes := n.run("ps -o args", shared).stdout
		assert.Contains(t, processes, "sleep 1000")
		assert.NotContains(t, processes, "sleep 2000")
	})
}

func TestAPodKeepsThePolicyThatItStartedWith(t *testing.T) {
	inNamespace(t, "k8s.io", "", func(t *testing.T, n *node) {
		pause := n.startPod()
		write(t, n.policy, "version = 1\nbroken")
		assert.Equal(t, result{stdout: "ran\n"}, n.run("echo ran", inPod(pause)))
		assert.Contains(t, n.refusal("pod.mismatch", inPod(pause), annotate("io.bulkhead.traits", "generated-code")), "set io.bulkhead.traits=generated-code on the pod")
		n.refusal("policy.invalid")
	})
}

func TestAKilledPodShimLeavesNothing(t *testing.T) {
	inNamespace(t, "k8s.io", "", func(t *testing.T, n *node) {
		pause := n.startPod()
		app := n.serve(inPod(pause))
		app.killShim()
		eventually(t, "the pause container's exit", func() bool { return read(pause.bundle()+"/config.json") == "" })
		assert.Equal(t, "shim lost", n.exitRecord(pause.ID()).Reason)
		assert.Equal(t, "shim lost", n.exitRecord(app.ID()).Reason)
	})
}

func TestOnlyCRICanPutAContainerInAPod(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		victim := n.startPod()
		assert.NotEqual(t, victim.shimPid(), n.serve(podAnnotations("container", victim.ID())).shimPid())
	})
	newNode(t, sharedDaemon(t), "k8s.io").withProfile("runc", "").refusal("pod.missing", podAnnotations("container", "no-such-pod"))
}

func TestAPodEndsWithTheLifetimeOfItsPauseContainer(t *testing.T) {
	lifetime := time.Duration(count(3, 40)) * time.Second
	inNamespace(t, "k8s.io", "limits.lifetime = '"+lifetime.String()+"'", func(t *testing.T, n *node) {
		pause := n.startPod()
		// One that is never started has no lifetime of its own.
		app := n.define(newID(), forever, inPod(pause))
		require.NoError(t, app.create(nil))
		for _, b := range []*box{pause, app} {
			assert.Equal(t, 137, b.wait())
			assert.Equal(t, "lifetime of "+lifetime.String()+" exceeded", n.exitRecord(b.ID()).Reason)
		}
	})
}

func TestPortForwardOutlastsAShortageOfDescriptors(t *testing.T) {
	inNamespace(t, "k8s.io", "", func(t *testing.T, n *node) {
		if n.onRunc() {
			t.Skip("on runc, CRI reaches the pod's localhost without the shim")
		}
		network := makeNetwork(t)
		pause := n.startPod(network.spec())
		n.define(newID(), "echo served >/tmp/index.html; httpd -p 127.0.0.1:8080 -h /tmp; "+forever, inPod(pause)).start(nil).await("ready")
		request := func() (conn net.Conn) {
			var err error
			inNetwork(t, network.path, func() { conn, err = net.Dial("tcp", "127.0.0.1:8080") })
			require.NoError(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
			must(io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n"))
			return conn
		}

		var usual unix.Rlimit
		shim := pause.shimPid()
		require.NoError(t, unix.Prlimit(shim, unix.RLIMIT_NOFILE, nil, &usual))
		require.NoError(t, unix.Prlimit(shim, unix.RLIMIT_NOFILE, &unix.Rlimit{Max: usual.Max}, nil))
		request()
		time.Sleep(300 * time.Millisecond) // for accept to fail
		require.NoError(t, unix.Prlimit(shim, unix.RLIMIT_NOFILE, &usual, nil))

		status, err := bufio.NewReader(request()).ReadString('\n')
		require.NoError(t, err)
		assert.Contains(t, status, "200 OK")
	})
}
