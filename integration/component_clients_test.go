package integration

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func (story componentStory) runWith(t *testing.T, cli *client) {
	archive := t.TempDir() + "/tool.tar"
	require.Zero(t, runCommand(nil, "./mkimage", archive, toolComponent).code)
	cli.do("load", "-i", archive)
	cli.withProfile("component", story.profile).installPolicy()
	args := append(runOnBulkhead("--rm", "-v", story.dir+":/in:ro", toolImage), story.steps()...)
	story.verify(t, cli.try(nil, args...))

	got := cli.try(strings.NewReader("input"), runOnBulkhead("--rm", "-i", toolImage, "stdin", "exit=5")...)
	assert.Equal(t, result{"input\n", got.stderr, 5}, got)

	name := newID()
	t.Cleanup(func() { cli.do("rm", "-f", name) })
	cli.do(runOnBulkhead("-d", "--name", name, toolImage, "idle")...)
	cli.awaitLog(name, "ready")
	refused := cli.try(nil, "exec", name, "tool.wasm")
	assert.Contains(t, refused.stdout+refused.stderr, "[exec.wasm]")
	cli.do("stop", "-t", "100", name)
	assert.Equal(t, "143\n", cli.do("wait", name))
}

func TestClientNerdctlRunsAComponent(t *testing.T) {
	needClients(t)
	notUnderEmulation(t, sameOnEveryHost)
	story := newComponentStory(t)
	story.api.becomeTheInternet(t)
	story.runWith(t, &client{newHost(t, startNerdctl(t), "default"), t, []string{"nerdctl"}})
}

func TestClientDockerRunsAComponent(t *testing.T) {
	needClients(t)
	notUnderEmulation(t, sameOnEveryHost)
	story := newComponentStory(t)
	story.api.becomeTheInternet(t)
	d, docker := startDocker(t)
	story.runWith(t, &client{newHost(t, d, "moby"), t, docker})
}

func TestClientCRIRunsAComponentInAPodWhoseProfileHasNoOtherBackend(t *testing.T) {
	needClients(t)
	notUnderEmulation(t, sameOnEveryHost)
	story := newComponentStory(t)
	d := criDaemon(t, "")
	h := componentHost(t, d, "k8s.io", story.profile).installPolicy()
	logs := t.TempDir()
	runtime := cri.NewRuntimeServiceClient(d.client.Conn().(*grpc.ClientConn))
	config := &cri.PodSandboxConfig{
		Metadata:     &cri.PodSandboxMetadata{Name: "tool", Namespace: "team", Uid: "1"},
		LogDirectory: logs,
		DnsConfig:    &cri.DNSConfig{Servers: []string{resolverAddress}},
		Linux:        &cri.LinuxPodSandboxConfig{CgroupParent: cgroupRoot},
	}
	runPod := &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: "bulkhead"}
	pod := must(runtime.RunPodSandbox(h.ctx, runPod)).GetPodSandboxId()
	defer func() { must(runtime.RemovePodSandbox(h.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod})) }()
	assert.Equal(t, "component", h.auditRecords(pod)[0].Backend)

	// The second container shows that the pod's network outlasts the first.
	for _, name := range []string{"first", "second"} {
		create := &cri.CreateContainerRequest{PodSandboxId: pod, SandboxConfig: config, Config: &cri.ContainerConfig{
			Metadata: &cri.ContainerMetadata{Name: name},
			Image:    &cri.ImageSpec{Image: toolImage},
			Args:     story.steps(),
			LogPath:  name,
			Mounts:   []*cri.Mount{{HostPath: story.dir, ContainerPath: "/in", Readonly: true}},
		}}
		id := must(runtime.CreateContainer(h.ctx, create)).GetContainerId()
		must(runtime.StartContainer(h.ctx, &cri.StartContainerRequest{ContainerId: id}))

		var status *cri.ContainerStatus
		eventually(t, "the exit", func() bool {
			status = must(runtime.ContainerStatus(h.ctx, &cri.ContainerStatusRequest{ContainerId: id})).GetStatus()
			return status.GetState() == cri.ContainerState_CONTAINER_EXITED
		})
		got := result{code: int(status.GetExitCode())}
		for _, entry := range regexp.MustCompile(`(?m)^\S+ stdout F (.*\n)`).FindAllStringSubmatch(readFile(logs+"/"+name), -1) {
			got.stdout += entry[1]
		}
		story.verify(t, got)
	}
}

func TestClientKubernetesRunsAComponent(t *testing.T) {
	needKubernetes(t)
	notUnderEmulation(t, sameOnEveryHost)
	skipWithoutCondaTool(t, kubernetesBin+"kubelet")
	story := newComponentStory(t)
	story.api.becomeTheInternet(t)
	d := criDaemon(t, "")
	kubectl := startKubernetes(t, d.socket(), "--disable-admission-plugins=ServiceAccount").kubectl
	h := componentHost(t, d, "k8s.io", story.profile)
	h.editPolicy(`["component"]`, `["runc", "component"]`)
	cli := &client{h.installPolicy(), t, kubectl}
	cli.apply(`{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: component}, handler: bulkhead}`)
	cli.apply(`{apiVersion: v1, kind: ConfigMap, metadata: {name: files}, data: {file: granted}}`)

	// Compiling it needs more than the next pod's limit, so a pod with none fills the cache, as docs/components.md says.
	warmUp := cli.pod("io.bulkhead.backend: component",
		fmt.Sprintf(`containers: [{name: tool, image: %q, imagePullPolicy: Never}]`, toolImage))
	cli.awaitStatus(warmUp, "phase", "Succeeded")

	pod := cli.pod("io.bulkhead.backend: component", fmt.Sprintf(`volumes: [{name: in, configMap: {name: files}}],
		securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}},
		containers: [{name: tool, image: %q, imagePullPolicy: Never, args: %s, volumeMounts: [{name: in, mountPath: /in}],
			resources: {limits: {memory: 128Mi}}, securityContext: {readOnlyRootFilesystem: true}}]`,
		toolImage, must(json.Marshal(story.steps()))))
	cli.awaitStatus(pod, "phase", "Succeeded")
	// The kubelet's log has both streams, and stderr has the reason for the step that fails.
	stdout := regexp.MustCompile(`(?m)^(fetch=|bulkhead-component: ).*\n`).ReplaceAllString(cli.do("logs", pod), "")
	story.verify(t, result{stdout: stdout})
	assert.Contains(t, readFile(h.auditLog), `"backend":"component"`)
}
