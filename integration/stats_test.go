package integration

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// metricsAddress is in the tests' own network namespace.
const metricsAddress = "127.0.0.1:11338"

// scrapeMemory scrapes containerd's Prometheus metrics, and returns a container's use of memory.
// It fails the test unless they have the container's series for memory, processes and CPU throttling.
func (n *node) scrapeMemory(id string) float64 {
	n.Helper()
	series := []string{"container_memory_usage_usage_bytes", "container_pids_current", "container_cpu_throttle_periods_total"}
	if cgroupV2() {
		series = []string{"container_memory_usage_bytes", "container_pids_current", "container_cpu_nr_periods_total"}
	}
	var values []float64
	// containerd leaves out a container whose shim takes two seconds to answer, as one may on a busy machine.
	eventually(n, "the metrics of "+id, func() bool {
		page := fetch("http://" + metricsAddress + "/v1/metrics")
		require.True(n, strings.HasPrefix(page, "# HELP"), "the scrape failed: %.500s", page)
		values = nil
		for _, name := range series {
			sample := regexp.MustCompile(`(?m)^` + name + `\{container_id="` + id + `".*\} (\S+)$`).FindStringSubmatch(page)
			if sample == nil {
				return false
			}
			values = append(values, must(strconv.ParseFloat(sample[1], 64)))
		}
		return true
	})
	return values[0]
}

// readStats reads a container's statistics with Prometheus's scrape and with ctr, and returns its use of memory.
func (b *box) readStats() float64 {
	b.n.Helper()
	memory := b.n.scrapeMemory(b.ID())
	got := b.n.ctr(nil, "task", "metrics", b.ID())
	require.Zero(b.n, got.code, got.stderr)
	assert.Contains(b.n, got.stdout, "pids.current")
	return memory
}

// readStatsInEveryState takes a container, which prints ready and stays, from its creation to its exit.
func (b *box) readStatsInEveryState() {
	require.NoError(b.n, b.create(nil))
	b.readStats()

	require.NoError(b.n, b.Start(b.n.ctx))
	b.await("ready")
	assert.Positive(b.n, b.readStats(), "running")

	require.NoError(b.n, b.task.Pause(b.n.ctx))
	assert.Positive(b.n, b.readStats(), "paused")
	require.NoError(b.n, b.task.Resume(b.n.ctx))

	b.signal(syscall.SIGKILL)
	b.wait()
	b.readStats()
}

func TestStatsOfAPodAreCompleteInEveryState(t *testing.T) {
	onBackends(t, func(t *testing.T, backend string) {
		d := ownDaemon(t, &daemon{program: "containerd", metrics: metricsAddress})
		n := newNode(t, d, "k8s.io").withProfile(backend, "")
		pause := n.startPod()
		n.define(newID(), forever, inPod(pause)).readStatsInEveryState()
		pause.readStats()
		pause.signal(syscall.SIGKILL)
		pause.wait()
		pause.readStats()
	})
}

func TestStatsOfALoneContainerAreCompleteInEveryState(t *testing.T) {
	d := ownDaemon(t, &daemon{program: "containerd", metrics: metricsAddress})
	onBackends(t, func(t *testing.T, backend string) {
		newNode(t, d, "default").withProfile(backend, "").define(newID(), forever).readStatsInEveryState()
	})
	t.Run("wasm", func(t *testing.T) {
		wasmNode(t, d, "default").define(newID(), "", steps("spin")).readStatsInEveryState()
	})
}

func TestStatsOfAPodReachOlderContainerds(t *testing.T) {
	for _, program := range []string{"containerd-1.7", "containerd-debian"} {
		t.Run(program, func(t *testing.T) {
			onBackends(t, func(t *testing.T, backend string) {
				d := ownDaemon(t, &daemon{program: program, metrics: metricsAddress})
				n := newNode(t, d, "k8s.io").withProfile(backend, "")
				assert.Positive(t, n.serve(inPod(n.startPod())).readStats())
			})
		})
	}
}

// isolatedCNI returns a CNI configuration, and a directory of plugins that give a pod an eth0 which leads nowhere.
func isolatedCNI(t *testing.T) (network, pluginDir string) {
	pluginDir = t.TempDir()
	const plugin = `cat >/dev/null
		case $CNI_COMMAND in
		VERSION) echo '{"cniVersion":"1.0.0","supportedVersions":["0.3.1","1.0.0"]}' ;;
		ADD) nsenter --net="$CNI_NETNS" sh -ec '%s' && echo '%s' ;;
		esac`
	script(t, filepath.Join(pluginDir, "loopback"), fmt.Sprintf(plugin, "ip link set lo up", `{"cniVersion":"0.3.1"}`))
	script(t, filepath.Join(pluginDir, "isolated"), fmt.Sprintf(plugin,
		"ip link add eth0 type veth peer name peer0; ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up",
		`{"cniVersion":"1.0.0","interfaces":[{"name":"eth0"}],"ips":[{"address":"192.0.2.2/24","interface":0}]}`))
	return `{"cniVersion":"1.0.0","name":"test","plugins":[{"type":"isolated"}]}`, pluginDir
}

// checkCRIStats runs a pod with one container that stays, and asks CRI for its statistics in each way that there is.
func checkCRIStats(t *testing.T, n *node, backend string, container *cri.ContainerConfig) {
	write(t, "/etc/bulkhead/policy.toml", read(n.withProfile(backend, "").policy))
	runtime := cri.NewRuntimeServiceClient(n.client.Conn().(*grpc.ClientConn))
	config := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: backend, Namespace: "team", Uid: newID()},
		Linux:    &cri.LinuxPodSandboxConfig{CgroupParent: cgroupRoot},
	}
	sandbox, err := runtime.RunPodSandbox(n.ctx, &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: "bulkhead"})
	require.NoError(t, err)
	pod := sandbox.GetPodSandboxId()
	t.Cleanup(func() {
		_, err := runtime.RemovePodSandbox(n.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod})
		assert.NoError(t, err)
	})
	container.Metadata = &cri.ContainerMetadata{Name: "app"}
	created, err := runtime.CreateContainer(n.ctx, &cri.CreateContainerRequest{PodSandboxId: pod, SandboxConfig: config, Config: container})
	require.NoError(t, err)
	id := created.GetContainerId()
	_, err = runtime.StartContainer(n.ctx, &cri.StartContainerRequest{ContainerId: id})
	require.NoError(t, err)
	require.Equal(t, backend, n.records(id)[0].Backend)

	assert.Positive(t, n.scrapeMemory(id))

	list, err := runtime.ListContainerStats(n.ctx, &cri.ListContainerStatsRequest{})
	require.NoError(t, err)
	require.Len(t, list.GetStats(), 1)
	stats := list.GetStats()[0]
	assert.NotNil(t, stats.GetCpu().GetUsageCoreNanoSeconds())
	assert.Positive(t, stats.GetMemory().GetWorkingSetBytes().GetValue())
	assert.Zero(t, stats.GetMemory().GetAvailableBytes().GetValue(), "CRI reports zero for a container with no limit")

	podStats, err := runtime.PodSandboxStats(n.ctx, &cri.PodSandboxStatsRequest{PodSandboxId: pod})
	require.NoError(t, err)
	assert.Positive(t, podStats.GetStats().GetLinux().GetProcess().GetProcessCount().GetValue())

	metrics, err := runtime.ListPodSandboxMetrics(n.ctx, &cri.ListPodSandboxMetricsRequest{})
	require.NoError(t, err)
	for _, name := range []string{
		"container_cpu_cfs_periods_total", "container_memory_kernel_usage", "container_memory_swap", "container_oom_events_total",
	} {
		assert.True(t, strings.Contains(metrics.String(), name), "the pod's metrics lack %s", name)
	}
}

func TestStatsOfAPodReachCRI(t *testing.T) {
	network, pluginDir := isolatedCNI(t)
	d := configureCRI(t, "", network, pluginDir)
	d.metrics = metricsAddress
	ownDaemon(t, d)
	onBackends(t, func(t *testing.T, backend string) {
		checkCRIStats(t, newNode(t, d, "k8s.io"), backend,
			&cri.ContainerConfig{Image: &cri.ImageSpec{Image: imageName}, Command: []string{"sleep", "1000"}})
	})
	t.Run("wasm", func(t *testing.T) {
		checkCRIStats(t, wasmNode(t, d, "k8s.io"), "wasm",
			&cri.ContainerConfig{Image: &cri.ImageSpec{Image: toolImage}, Args: []string{"spin"}})
	})
}

// checkStats runs a container that prints ready and stays, and reads its statistics while it runs and is paused.
func (c *client) checkStats(imageAndArgs ...string) {
	name := newID()
	c.t.Cleanup(func() { c.do("rm", "-f", name) })
	flags := []string{"run", "-d", "--name", name, "--network", "none", "--runtime", runtimeName, "--cgroup-parent", cgroupRoot, "--pull", "never"}
	id := strings.TrimSpace(c.do(append(flags, imageAndArgs...)...))
	c.awaitLog(name, "ready")
	// nerdctl prints zeros if no answer has come within its short wait.
	inUse := regexp.MustCompile(`^[0-9.]*[1-9][0-9.]*[KM]iB / [0-9.]*[1-9]`)
	eventually(c.t, "stats to show memory in use, and a limit", func() bool {
		return inUse.MatchString(c.do("stats", "--no-stream", "--format", "{{.MemUsage}}", name))
	})
	assert.Positive(c.t, c.scrapeMemory(id))

	c.do("pause", name)
	c.do("stats", "--no-stream", name)
	c.do("unpause", name)
}

// checkStatsOnEachBackend includes another shim, which the other tests of clients leave out.
func checkStatsOnEachBackend(t *testing.T, d *daemon, namespace string, commandLine ...string) {
	for backend := range strings.SplitSeq(*backendsFlag, ",") {
		t.Run(backend, func(t *testing.T) {
			needBackend(t, backend)
			c := &client{newNode(t, d, namespace).withProfile(backend, "").asNodePolicy(), t, commandLine}
			c.checkStats(imageName, "sh", "-c", forever)
		})
	}
	t.Run("wasm", func(t *testing.T) {
		c := &client{newNode(t, d, namespace).withProfile("wasm", "").asNodePolicy(), t, commandLine}
		archive := filepath.Join(t.TempDir(), "tool.tar")
		require.Zero(t, command(nil, "./mkimage", archive, toolsDir+"/tool.wasm").code)
		c.do("load", "-i", archive)
		c.checkStats(toolImage, "spin")
	})
}

func TestClientStatsReachNerdctl(t *testing.T) {
	checkStatsOnEachBackend(t, startNerdctl(t), "default", "nerdctl")
}

func TestClientStatsReachDocker(t *testing.T) {
	d, docker := startDocker(t)
	checkStatsOnEachBackend(t, d, "moby", docker...)
}
