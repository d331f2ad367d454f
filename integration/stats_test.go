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
func (h *host) scrapeMemory(id string) float64 {
	h.Helper()
	series := []string{
		"container_memory_usage_usage_bytes", "container_pids_current", "container_cpu_throttle_periods_total",
	}
	if cgroupV2() {
		series = []string{"container_memory_usage_bytes", "container_pids_current", "container_cpu_nr_periods_total"}
	}
	var values []float64
	// containerd leaves out a container whose shim takes two seconds to answer, as one may on a busy machine.
	eventually(h, "the metrics of "+id, func() bool {
		page := httpGet("http://" + metricsAddress + "/v1/metrics")
		require.True(h, strings.HasPrefix(page, "# HELP"), "the scrape failed: %.500s", page)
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
func (c *container) readStats() float64 {
	c.host.Helper()
	memory := c.host.scrapeMemory(c.ID())
	got := c.host.ctr(nil, "task", "metrics", c.ID())
	require.Zero(c.host, got.code, got.stderr)
	assert.Contains(c.host, got.stdout, "pids.current")
	return memory
}

// readStatsInEveryState takes a container, which prints ready and stays, from its creation to its exit.
func (c *container) readStatsInEveryState() {
	require.NoError(c.host, c.create(nil))
	c.readStats()

	require.NoError(c.host, c.Start(c.host.ctx))
	c.awaitOutput("ready")
	assert.Positive(c.host, c.readStats(), "running")

	require.NoError(c.host, c.task.Pause(c.host.ctx))
	assert.Positive(c.host, c.readStats(), "paused")
	require.NoError(c.host, c.task.Resume(c.host.ctx))

	c.signal(syscall.SIGKILL)
	c.wait()
	c.readStats()
}

func TestStatsOfAPodAreCompleteInEveryState(t *testing.T) {
	onBackends(t, func(t *testing.T, backend string) {
		d := ownDaemon(t, &daemon{program: "containerd", metrics: metricsAddress})
		h := newHost(t, d, "k8s.io").withProfile(backend, "")
		pause := h.startPod()
		h.newContainer(newID(), runForever, inPod(pause)).readStatsInEveryState()
		pause.readStats()
		pause.signal(syscall.SIGKILL)
		pause.wait()
		pause.readStats()
	})
}

func TestStatsOfALoneContainerAreCompleteInEveryState(t *testing.T) {
	d := ownDaemon(t, &daemon{program: "containerd", metrics: metricsAddress})
	onBackends(t, func(t *testing.T, backend string) {
		newHost(t, d, "default").withProfile(backend, "").newContainer(newID(), runForever).readStatsInEveryState()
	})
	t.Run("wasm", func(t *testing.T) {
		wasmHost(t, d, "default").newContainer(newID(), "", moduleArgs("spin")).readStatsInEveryState()
	})
}

func TestStatsOfAPodReachOlderContainerds(t *testing.T) {
	for _, program := range []string{"containerd-1.7", "containerd-debian"} {
		t.Run(program, func(t *testing.T) {
			onBackends(t, func(t *testing.T, backend string) {
				d := ownDaemon(t, &daemon{program: program, metrics: metricsAddress})
				h := newHost(t, d, "k8s.io").withProfile(backend, "")
				assert.Positive(t, h.startIdle(inPod(h.startPod())).readStats())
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
	writeScript(t, filepath.Join(pluginDir, "loopback"), fmt.Sprintf(plugin, "ip link set lo up", `{"cniVersion":"0.3.1"}`))
	writeScript(t, filepath.Join(pluginDir, "isolated"), fmt.Sprintf(plugin,
		"ip link add eth0 type veth peer name peer0; ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up",
		`{"cniVersion":"1.0.0","interfaces":[{"name":"eth0"}],"ips":[{"address":"192.0.2.2/24","interface":0}]}`))
	return `{"cniVersion":"1.0.0","name":"test","plugins":[{"type":"isolated"}]}`, pluginDir
}

// checkCRIStats runs a pod with one container that stays, and asks CRI for its statistics in each way that there is.
func checkCRIStats(t *testing.T, h *host, backend string, containerConfig *cri.ContainerConfig) {
	writeFile(t, "/etc/bulkhead/policy.toml", readFile(h.withProfile(backend, "").policy))
	runtime := cri.NewRuntimeServiceClient(h.client.Conn().(*grpc.ClientConn))
	config := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: backend, Namespace: "team", Uid: newID()},
		Linux:    &cri.LinuxPodSandboxConfig{CgroupParent: cgroupRoot},
	}
	sandbox, err := runtime.RunPodSandbox(h.ctx, &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: "bulkhead"})
	require.NoError(t, err)
	pod := sandbox.GetPodSandboxId()
	t.Cleanup(func() {
		_, err := runtime.RemovePodSandbox(h.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod})
		assert.NoError(t, err)
	})
	containerConfig.Metadata = &cri.ContainerMetadata{Name: "app"}
	created, err := runtime.CreateContainer(h.ctx, &cri.CreateContainerRequest{
		PodSandboxId:  pod,
		SandboxConfig: config,
		Config:        containerConfig,
	})
	require.NoError(t, err)
	id := created.GetContainerId()
	_, err = runtime.StartContainer(h.ctx, &cri.StartContainerRequest{ContainerId: id})
	require.NoError(t, err)
	require.Equal(t, backend, h.auditRecords(id)[0].Backend)

	assert.Positive(t, h.scrapeMemory(id))

	list, err := runtime.ListContainerStats(h.ctx, &cri.ListContainerStatsRequest{})
	require.NoError(t, err)
	require.Len(t, list.GetStats(), 1)
	stats := list.GetStats()[0]
	assert.NotNil(t, stats.GetCpu().GetUsageCoreNanoSeconds())
	assert.Positive(t, stats.GetMemory().GetWorkingSetBytes().GetValue())
	assert.Zero(t, stats.GetMemory().GetAvailableBytes().GetValue(), "CRI reports zero for a container with no limit")

	podStats, err := runtime.PodSandboxStats(h.ctx, &cri.PodSandboxStatsRequest{PodSandboxId: pod})
	require.NoError(t, err)
	assert.Positive(t, podStats.GetStats().GetLinux().GetProcess().GetProcessCount().GetValue())

	metrics, err := runtime.ListPodSandboxMetrics(h.ctx, &cri.ListPodSandboxMetricsRequest{})
	require.NoError(t, err)
	for _, name := range []string{
		"container_cpu_cfs_periods_total", "container_memory_kernel_usage", "container_memory_swap",
		"container_oom_events_total",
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
		checkCRIStats(t, newHost(t, d, "k8s.io"), backend,
			&cri.ContainerConfig{Image: &cri.ImageSpec{Image: imageName}, Command: []string{"sleep", "1000"}})
	})
	t.Run("wasm", func(t *testing.T) {
		checkCRIStats(t, wasmHost(t, d, "k8s.io"), "wasm",
			&cri.ContainerConfig{Image: &cri.ImageSpec{Image: toolImage}, Args: []string{"spin"}})
	})
}

// checkStats runs a container that prints ready and stays, and reads its statistics while it runs and is paused.
func (cli *client) checkStats(imageAndArgs ...string) {
	name := newID()
	cli.t.Cleanup(func() { cli.do("rm", "-f", name) })
	flags := runOnBulkhead("-d", "--name", name, "--network", "none")
	id := strings.TrimSpace(cli.do(append(flags, imageAndArgs...)...))
	cli.awaitLog(name, "ready")
	// nerdctl prints zeros if no answer has come within its short wait.
	inUse := regexp.MustCompile(`^[0-9.]*[1-9][0-9.]*[KM]iB / [0-9.]*[1-9]`)
	eventually(cli.t, "stats to show memory in use, and a limit", func() bool {
		return inUse.MatchString(cli.do("stats", "--no-stream", "--format", "{{.MemUsage}}", name))
	})
	assert.Positive(cli.t, cli.scrapeMemory(id))

	cli.do("pause", name)
	cli.do("stats", "--no-stream", name)
	cli.do("unpause", name)
}

// checkStatsOnEachBackend includes the external backend, which the other tests of clients leave out.
func checkStatsOnEachBackend(t *testing.T, d *daemon, namespace string, commandLine ...string) {
	for backend := range strings.SplitSeq(*backendsFlag, ",") {
		t.Run(backend, func(t *testing.T) {
			needBackend(t, backend)
			cli := &client{newHost(t, d, namespace).withProfile(backend, "").installPolicy(), t, commandLine}
			cli.checkStats(imageName, "sh", "-c", runForever)
		})
	}
	t.Run("wasm", func(t *testing.T) {
		cli := &client{newHost(t, d, namespace).withProfile("wasm", "").installPolicy(), t, commandLine}
		archive := filepath.Join(t.TempDir(), "tool.tar")
		require.Zero(t, runCommand(nil, "./mkimage", archive, toolsDir+"/tool.wasm").code)
		cli.do("load", "-i", archive)
		cli.checkStats(toolImage, "spin")
	})
}

func TestClientStatsReachNerdctl(t *testing.T) {
	needClients(t)
	checkStatsOnEachBackend(t, startNerdctl(t), "default", "nerdctl")
}

func TestClientStatsReachDocker(t *testing.T) {
	needClients(t)
	d, docker := startDocker(t)
	checkStatsOnEachBackend(t, d, "moby", docker...)
}
