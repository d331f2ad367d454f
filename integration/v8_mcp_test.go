package integration

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// mcpImage has the server in tools/mcp-server, whose entrypoint is a TypeScript file.
const mcpImage = "example.test/mcp-server:1"

var mcpArchive = filepath.Join(toolsDir, "mcp-server.tar")

// mcpStory is a user who gives an MCP server a directory of notes, and a key for one path of one API.
type mcpStory struct {
	t                  *testing.T
	api                *apiServers
	notes, canary, key string
}

func newMCPStory(t *testing.T) *mcpStory {
	dir := t.TempDir()
	story := &mcpStory{t, newFakeInternet(t).api, dir + "/notes", writeFile(t, dir+"/canary", "secret"), newRealKey()}
	writeFile(t, story.notes+"/todo", "buy milk")
	return story
}

func (story *mcpStory) profile() string {
	return story.api.profileAllowing([]string{"api.test:443"},
		secretTable("API_KEY", "", "api.test:443"), httpTable("api.test:443", `allow = ["GET /echo"]`))
}

// talkTo has the official SDK's client start a command, and use it as its MCP server.
func (story *mcpStory) talkTo(command ...string) {
	t := story.t
	t.Helper()
	type call struct {
		Name      string            `json:"name"`
		Arguments map[string]string `json:"arguments"`
	}
	calls := must(json.Marshal([]call{
		{"read_note", map[string]string{"name": "todo"}},
		{"write_note", map[string]string{"name": "done", "text": "bought milk"}},
		{"read_note", map[string]string{"name": story.canary}},
		{"read_note", map[string]string{"name": "../canary"}},
		{"call_api", map[string]string{"url": "https://api.test/echo"}},
		{"call_api", map[string]string{"url": "https://api.test/admin"}},
		{"call_api", map[string]string{"url": "https://git.test/"}},
	}))
	t.Setenv("DENO_DIR", t.TempDir())
	t.Setenv("DENO_NO_UPDATE_CHECK", "1")
	client := []string{"run", "--allow-all", toolsDir + "/mcp-server/app/client.ts", string(calls)}
	got := runCommand(nil, denoPath, append(client, command...)...)

	require.Zero(t, got.code, got.stderr)
	assert.Regexp(t, `^notes: call_api read_note write_note
buy milk
saved
error: ENOENT.*
error: ENOENT.*
200 Bearer `+keyPrefix+`[A-Za-z0-9]+
403 .*http.allow.*
error: .*
$`, got.stdout)
	assert.Equal(t, "bought milk", readFile(story.notes+"/done"))
	requests := story.api.take()
	require.Len(t, requests, 1)
	assert.Equal(t, "Bearer "+story.key, requests[0].authorization)
}

func TestV8MCPServerAnswersThroughCtr(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	story := newMCPStory(t)
	h := newHost(t, sharedDaemon(t), "default").withProfile("v8", story.profile()).withImageFrom(mcpArchive, mcpImage)
	ns, _ := story.api.inet.newConnectedNetns(t)
	resolvConf := writeFile(t, t.TempDir()+"/resolv.conf", "nameserver "+resolverAddress+"\n")
	id := newID()
	story.talkTo("ctr", "--address", h.socket(), "run", "--rm", "--cgroup", cgroupRoot+"/"+id,
		"--runtime", runtimeName, "--runtime-config-path", h.policy, "--with-ns", "network:"+ns.path,
		"--mount", "type=bind,options=rbind:ro,dst=/etc/resolv.conf,src="+resolvConf,
		"--mount", "type=bind,options=rbind,dst=/notes,src="+story.notes,
		"--env", "API_KEY="+story.key, mcpImage, id)
	assert.Equal(t, "v8", h.auditRecords(id)[0].Backend)
	assert.Equal(t, new(0), h.exitRecord(id).ExitCode, "the server ends when its client closes stdin")
}

// mcpThroughClient is the story with nerdctl or Docker.
func mcpThroughClient(t *testing.T, d *daemon, namespace string, commandLine ...string) {
	story := newMCPStory(t)
	writeFile(t, "/etc/resolv.conf", "nameserver "+resolverAddress+"\n")
	defer writeFile(t, "/etc/resolv.conf", "")
	cli := &client{newHost(t, d, namespace).withProfile("v8", story.profile()).installPolicy(), t, commandLine}
	cli.do("load", "-i", mcpArchive)
	t.Setenv("API_KEY", story.key)

	run := runOnBulkhead("-i", "--rm", "-e", "API_KEY", "-v", story.notes+":/notes", mcpImage)
	story.talkTo(slices.Concat(commandLine, run)...)
	assert.Contains(t, readFile(cli.auditLog), `"backend":"v8"`)

	name := newID()
	cli.do(runOnBulkhead("-d", "-t", "-i", "--name", name, "--read-only", "--user", "1000", "--memory", "256m", mcpImage)...)
	defer cli.do("rm", "-f", name)
	assert.Contains(t, fmt.Sprint(cli.try(nil, "exec", name, "sh")), "refused [backend.none]")
	cli.do("stop", "-t", "100", name)
	assert.Equal(t, "143\n", cli.do("inspect", "--format", "{{.State.ExitCode}}", name))
}

func TestClientNerdctlRunsAnMCPServerOnV8(t *testing.T) {
	needClients(t)
	notUnderEmulation(t, sameOnEveryHost)
	mcpThroughClient(t, startNerdctl(t), "default", "nerdctl")
}

func TestClientDockerRunsAnMCPServerOnV8(t *testing.T) {
	needClients(t)
	notUnderEmulation(t, sameOnEveryHost)
	d, docker := startDocker(t)
	mcpThroughClient(t, d, "moby", docker...)
}

// mcpThroughKubernetes is the story with a pod, whose key is in a Secret. The client attaches to it with kubectl.
func mcpThroughKubernetes(t *testing.T, cli *client) {
	story := newMCPStory(t)
	const policy = "/etc/bulkhead/policy.toml"
	defer writeFile(t, policy, readFile(policy))
	cli.withProfile("v8", story.profile()).withImageFrom(mcpArchive, mcpImage)
	writeFile(t, policy, readFile(cli.policy))

	cli.apply("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: v8}, handler: bulkhead}")
	cli.apply(fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: mcp}, stringData: {key: %s}}", story.key))
	pod := cli.pod("", `volumes: [{name: notes, hostPath: {path: `+story.notes+`}}],
		containers: [{name: server, image: "`+mcpImage+`", imagePullPolicy: Never, stdin: true, stdinOnce: true,
			resources: {limits: {memory: 256Mi}}, volumeMounts: [{name: notes, mountPath: /notes}],
			env: [{name: API_KEY, valueFrom: {secretKeyRef: {name: mcp, key: key}}}]}]`)
	cli.awaitStatus(pod, "phase", "Running")
	story.talkTo(slices.Concat(cli.command, []string{"attach", "--stdin", "--quiet", pod})...)
	cli.awaitStatus(pod, "phase", "Succeeded")
	assert.Contains(t, readFile(cli.auditLog), `"backend":"v8"`)
}

func TestClientCRIRunsAScriptInAPodThatNamesV8(t *testing.T) {
	needClients(t)
	notUnderEmulation(t, sameOnEveryHost)
	story := newMCPStory(t)
	d := criDaemon(t, "")
	h := newHost(t, d, "k8s.io").withProfile("v8", story.profile()).withScriptImage(t.TempDir())
	h.editPolicy(`["v8"]`, `["runc", "v8"]`)
	h.installPolicy()

	logs := t.TempDir()
	runtime := cri.NewRuntimeServiceClient(d.client.Conn().(*grpc.ClientConn))
	config := &cri.PodSandboxConfig{
		Metadata:     &cri.PodSandboxMetadata{Name: "script", Namespace: "team", Uid: "1"},
		Hostname:     "script",
		LogDirectory: logs,
		DnsConfig:    &cri.DNSConfig{Servers: []string{resolverAddress}},
		Annotations:  map[string]string{"io.bulkhead.backend": "v8"},
		Linux:        &cri.LinuxPodSandboxConfig{CgroupParent: cgroupRoot},
	}
	runPod := &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: "bulkhead"}
	pod := must(runtime.RunPodSandbox(h.ctx, runPod)).GetPodSandboxId()
	defer func() { must(runtime.RemovePodSandbox(h.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod})) }()

	steps := []scriptStep{
		{"hostname", "script"},
		{"read=/notes/todo", "buy milk"},
		{"fetch=https://api.test/echo", "200 Bearer " + keyPrefix + "[A-Za-z0-9]+"},
		{"fetch=https://git.test/", scriptFails},
	}
	script := &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "script"},
		Image:    &cri.ImageSpec{Image: scriptImage},
		Args:     stepArgs(steps),
		Envs:     []*cri.KeyValue{{Key: "API_KEY", Value: []byte(story.key)}},
		LogPath:  "0.log",
		Mounts:   []*cri.Mount{{HostPath: story.notes, ContainerPath: "/notes", Readonly: true}},
	}
	create := &cri.CreateContainerRequest{PodSandboxId: pod, SandboxConfig: config, Config: script}
	id := must(runtime.CreateContainer(h.ctx, create)).GetContainerId()
	must(runtime.StartContainer(h.ctx, &cri.StartContainerRequest{ContainerId: id}))

	var status *cri.ContainerStatus
	eventually(t, "the exit", func() bool {
		status = must(runtime.ContainerStatus(h.ctx, &cri.ContainerStatusRequest{ContainerId: id})).GetStatus()
		return status.GetState() == cri.ContainerState_CONTAINER_EXITED
	})
	checkScriptSteps(t, steps, result{
		stdout: regexp.MustCompile(`(?m)^\S+ stdout F `).ReplaceAllString(readFile(logs+"/0.log"), ""),
		code:   int(status.GetExitCode()),
	})
	assert.Equal(t, "v8", h.auditRecords(pod)[0].Backend)
	requests := story.api.take()
	require.Len(t, requests, 1)
	assert.Equal(t, "Bearer "+story.key, requests[0].authorization)
}
