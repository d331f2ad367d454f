package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const getBothHosts = "/goclient http https://api.test/ https://plain.test/"

var gotBothHosts = result{stdout: "HTTP/2.0 ok\nHTTP/2.0 ok\n"}

// connected gives a container a network namespace on the fake internet, and the Go client.
func (api *apiServers) connected(h *host) oci.SpecOpts {
	ns, _ := api.inet.newConnectedNetns(h)
	return oci.Compose(ns.spec(), withPlainGoClient(h))
}

func TestAnInitThatIsNotRootTrustsTheCAOnAReadOnlyRoot(t *testing.T) {
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	onEachBackend(t, api.terminatingProfile(), func(t *testing.T, h *host) {
		got := h.run(getBothHosts, api.connected(h), api.withRootAt(t, "/etc/pki/tls/certs/ca-bundle.crt"),
			oci.WithRootFSReadonly(), oci.WithUIDGID(1000, 1000))
		assert.Equal(t, gotBothHosts, got)
	})
}

func TestAPodsContainersTrustOneCAAndEachItsOwnRoots(t *testing.T) {
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	// The kubelet lays a ConfigMap out this way.
	configMap := t.TempDir()
	writeFile(t, configMap+"/..2026/ca.crt", api.ca.PEM())
	shell(t, "cd "+configMap+"; ln -s ..2026 ..data; ln -s ..data/ca.crt ca.crt")

	onEachBackendIn(t, "k8s.io", api.terminatingProfile(), func(t *testing.T, h *host) {
		pause := h.startPod(api.connected(h))
		assert.NotContains(t, readFile(pause.bundle()+"/config.json"), "bulkhead-trust")

		member := oci.Compose(inPod(pause), withPlainGoClient(t))
		assert.Equal(t, gotBothHosts, h.run(getBothHosts, member,
			bind(configMap, "/config", "ro"), oci.WithEnv([]string{"SSL_CERT_FILE=/config/ca.crt"})))

		got := h.run(getBothHosts, member)
		assert.Equal(t, "HTTP/2.0 ok\n", got.stdout)
		assert.Contains(t, got.stderr, "unknown authority")
	})
}

func TestTheTrustStoreMakesNothingInAVolume(t *testing.T) {
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	onEachBackend(t, api.terminatingProfile(), func(t *testing.T, h *host) {
		etc := t.TempDir()
		writeFile(t, etc+"/ssl/certs/ca-certificates.crt", api.ca.PEM())
		writeFile(t, etc+"/resolv.conf", "nameserver "+resolverAddress+"\n")
		before := shell(t, "find "+etc)

		assert.Equal(t, gotBothHosts, h.run(getBothHosts, api.connected(h), bind(etc, "/etc")))
		assert.Equal(t, before, shell(t, "find "+etc))
	})
}

func TestAHostileImageStartsAndReadsNothingThroughItsTrustStore(t *testing.T) {
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	onEachBackend(t, api.terminatingProfile(), func(t *testing.T, h *host) {
		// api.caFile is on the host, and not in the container.
		image := withImageFiles(t, `mkdir -p etc/ssl/certs jdk/lib/security
			ln -s `+api.caFile+` .`+debianBundle+`
			ln -s ../../../../../../../../../..`+api.caFile+` etc/ssl/cert.pem
			ln -s /tmp etc/bulkhead-trust
			mkfifo fifo
			truncate -s 1G huge
			head -c 4096 /dev/urandom >jdk/lib/security/cacerts`)
		c := h.startIdle(api.connected(h), image, oci.WithEnv([]string{
			"SSL_CERT_FILE=/fifo", "CURL_CA_BUNDLE=/huge", "GIT_SSL_CAINFO=/dev/zero", "JAVA_HOME=/jdk",
			"NODE_EXTRA_CA_CERTS=" + api.caFile, "PIP_CERT=/proc/self/root" + api.caFile,
		}))

		assert.Equal(t, "HTTP/2.0 ok\n", c.succeeds("/goclient http https://api.test/"))
		store := c.succeeds(`cat "${SSL_CERT_FILE%/*}"/*.pem`)
		assert.NotContains(t, store, api.ca.PEM())
		assert.NotContains(t, store, "PRIVATE KEY")
		assert.Contains(t, c.exec(`echo >>"$SSL_CERT_FILE"`).stderr, "Read-only file system")
	})
}

func TestAContainerInAUserNamespaceTrustsTheCA(t *testing.T) {
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	ids := []specs.LinuxIDMapping{{ContainerID: 0, HostID: 100000, Size: 65536}}
	onEachBackend(t, api.terminatingProfile(), func(t *testing.T, h *host) {
		if h.backend == "firecracker" {
			t.Skip("Firecracker does not map user IDs")
		}
		id := newID()
		meta, err := h.client.NewContainer(h.ctx, id,
			containerd.WithRuntime(runtimeName, &runtimeoptions.Options{ConfigPath: h.policy}),
			containerd.WithRemappedSnapshot(id, h.image, 100000, 100000),
			containerd.WithNewSpec(oci.WithImageConfig(h.image), oci.WithCgroup(cgroupRoot+"/"+id),
				oci.WithProcessArgs("sh", "-c", getBothHosts+" && env -i "+getBothHosts), oci.WithUIDGID(1000, 1000),
				oci.WithUserNamespace(ids, ids), withPlainGoClient(t), api.withRootAt(t, debianBundle),
				withImageFiles(t, "chown -R 100000:100000 etc")))
		require.NoError(t, err)
		c := &container{process: process{host: h}, meta: meta}
		defer c.remove()

		// The namespace must belong to the container's user namespace, so the runtime makes it.
		require.NoError(t, c.create(nil))
		api.inet.addVeth(t, fmt.Sprintf("/proc/%d/ns/net", c.Pid()))
		require.NoError(t, c.Start(h.ctx))
		assert.Equal(t, result{stdout: strings.Repeat(gotBothHosts.stdout, 2)}, c.finish())
	})
}

func TestARootOnAReadOnlyFilesystemTrustsTheCA(t *testing.T) {
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	root := t.TempDir()
	require.NoError(t, os.Chmod(root, 0o755))
	shell(t, "cd "+root+`; mkdir -p bin dev etc mnt proc run sys tmp; touch goclient etc/resolv.conf
		cp "$(command -v busybox)" bin/sh; install -D `+api.caFile+" ."+debianBundle)
	mountForTest(t, root, root, "", unix.MS_BIND, "")
	require.NoError(t, unix.Mount("", root, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))

	onEachBackend(t, api.terminatingProfile(), func(t *testing.T, h *host) {
		assert.Equal(t, gotBothHosts, h.run(getBothHosts, api.connected(h), oci.WithRootFSPath(root), oci.WithRootFSReadonly()))
	})
}

func TestASandboxThatTerminatesNothingGetsNoTrustStore(t *testing.T) {
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	onEachBackend(t, api.profile(), func(t *testing.T, h *host) {
		got := h.run("env; cat /proc/mounts", api.connected(h))
		assert.Contains(t, got.stdout, "/goclient")
		assert.NotContains(t, got.stdout, "bulkhead-trust")
	})
}
