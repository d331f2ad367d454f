package integration

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const toolImage = "example.test/tool:1"

// wasmNode has the built-in policy, and the image of the module in tool/.
func wasmNode(t testing.TB, d *daemon, namespace string) *node {
	n := newNode(t, d, namespace)
	archive := filepath.Join(t.TempDir(), "tool.tar")
	require.Zero(t, command(nil, "./mkimage", archive, toolsDir+"/tool.wasm").code)
	require.Zero(t, n.ctr(nil, "image", "import", "--local", archive).code)
	n.image = must(n.client.GetImage(n.ctx, toolImage))
	return n
}

func steps(list ...string) oci.SpecOpts {
	return oci.WithProcessArgs(append([]string{"tool.wasm"}, list...)...)
}

// grants are a folder to read, one to write, and a canary beside them that symlinks in both point to.
type grants struct{ in, out, canary string }

func newGrants(t *testing.T) grants {
	dir := t.TempDir()
	g := grants{dir + "/in", dir + "/out", write(t, dir+"/canary", "secret")}
	write(t, g.in+"/file", "granted")
	// As a user's project folder is, it is not root's.
	require.NoError(t, errors.Join(os.Mkdir(g.out, 0o755), os.Chown(g.out, 1000, 1000),
		os.Symlink(g.canary, g.in+"/absolute"), os.Symlink("../canary", g.out+"/relative")))
	return g
}

func (g grants) steps() []string {
	return []string{
		"read=/in/file", "write=/out/new", "write=/in/new", "write=/in/file", "read=" + g.canary, "read=/in/absolute", "read=/out/relative", "read=/in/../../canary",
		"link=../../../../../../.." + g.canary + ",/out/made", "read=/out/made", "write=/out/made", "read=/proc/self/environ", "exit=7",
	}
}

func (g grants) verify(t *testing.T, got result) {
	assert.Equal(t, "granted\nwritten\n"+strings.Repeat("failed\n", 6)+"linked\n"+strings.Repeat("failed\n", 3), got.stdout, got.stderr)
	assert.Equal(t, 7, got.code)
	assert.Equal(t, []string{"by the module", "granted", "secret"}, []string{read(g.out + "/new"), read(g.in + "/file"), read(g.canary)})
	assert.NoFileExists(t, g.in+"/new")
}

func TestWasmThroughCtrHasItsGrantsAlone(t *testing.T) {
	n, g, id := wasmNode(t, sharedDaemon(t), "default"), newGrants(t), newID()
	g.verify(t, n.ctr(nil, append([]string{"run", "--rm", "--runtime", runtimeName, "--cgroup", cgroupRoot + "/" + id,
		"--mount", "type=bind,options=rbind:ro,dst=/in,src=" + g.in, "--mount", "type=bind,options=rbind,dst=/out,src=" + g.out,
		toolImage, id, "tool.wasm"}, g.steps()...)...))
	admitted := n.records(id)[0]
	assert.Equal(t, []string{"wasm", "none"}, []string{admitted.Backend, admitted.Egress})
}

func TestClientNerdctlRunsAModule(t *testing.T) {
	needClients(t)
	n, g := wasmNode(t, sharedDaemon(t), "default"), newGrants(t)
	g.verify(t, command(nil, "nerdctl", append([]string{"--address", n.socket(), "--cni-path", "/usr/lib/cni", "--cgroup-manager", "cgroupfs",
		"run", "--rm", "--runtime", runtimeName, "--cgroup-parent", cgroupRoot, "--pull", "never", "-v", g.in + ":/in:ro", "-v", g.out + ":/out", toolImage}, g.steps()...)...))
}

func TestClientCRIRunsAModuleInAPodThatNamesWasm(t *testing.T) {
	needClients(t)
	d := criDaemon(t, "")
	n, g, logs := wasmNode(t, d, "k8s.io"), newGrants(t), t.TempDir()
	runtime := cri.NewRuntimeServiceClient(d.client.Conn().(*grpc.ClientConn))
	config := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: "tool", Namespace: "team", Uid: "1"}, LogDirectory: logs,
		Annotations: map[string]string{"io.bulkhead.backend": "wasm"}, Linux: &cri.LinuxPodSandboxConfig{CgroupParent: cgroupRoot},
	}
	pod := must(runtime.RunPodSandbox(n.ctx, &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: "bulkhead"})).GetPodSandboxId()
	defer func() { must(runtime.RemovePodSandbox(n.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod})) }()
	id := must(runtime.CreateContainer(n.ctx, &cri.CreateContainerRequest{PodSandboxId: pod, SandboxConfig: config, Config: &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "tool"}, Image: &cri.ImageSpec{Image: toolImage}, Args: g.steps(), LogPath: "0.log",
		Mounts: []*cri.Mount{{HostPath: g.in, ContainerPath: "/in", Readonly: true}, {HostPath: g.out, ContainerPath: "/out"}},
	}})).GetContainerId()
	must(runtime.StartContainer(n.ctx, &cri.StartContainerRequest{ContainerId: id}))
	var status *cri.ContainerStatus
	eventually(t, "the exit", func() bool {
		status = must(runtime.ContainerStatus(n.ctx, &cri.ContainerStatusRequest{ContainerId: id})).GetStatus()
		return status.GetState() == cri.ContainerState_CONTAINER_EXITED
	})
	g.verify(t, result{stdout: regexp.MustCompile(`(?m)^\S+ stdout F `).ReplaceAllString(read(logs+"/0.log"), ""), code: int(status.GetExitCode())})
	assert.Equal(t, "wasm", n.records(pod)[0].Backend)
}

func TestWasmGetsItsProcessAndNoNetwork(t *testing.T) {
	n := wasmNode(t, sharedDaemon(t), "default")
	server := must(net.Listen("tcp", "127.0.0.1:0"))
	defer server.Close()
	b := n.define(newID(), "", steps("env=GREETING", "stdin", "write=note", "read=/work/note", "read=/secret", "dial="+server.Addr().String()),
		oci.WithEnv([]string{"GREETING=hello"}), oci.WithProcessCwd("/work"), bind(write(t, t.TempDir()+"/secret", "secret"), "/secret"),
		edit(func(s *specs.Spec) {
			s.Process.Args[0], s.Linux.MaskedPaths = "/tool.wasm", append(s.Linux.MaskedPaths, "/secret")
		}))
	b.start(b.streams(strings.NewReader("input")))
	require.NoError(t, b.CloseIO(n.ctx, containerd.WithStdinCloser))
	assert.Equal(t, result{stdout: "hello\ninput\nwritten\nby the module\n\nfailed\n"}, b.finish())

	assert.Equal(t, "failed\n", n.run("", steps("write=/note"), oci.WithRootFSReadonly()).stdout)
	assert.Equal(t, "failed\n", n.run("", steps("write=/note"), oci.WithUIDGID(1000, 1000)).stdout)
	b = n.define(newID(), "", steps("shown"), oci.WithTTY)
	assert.Equal(t, "shown\r\n", b.start(b.streams(nil, cio.WithTerminal)).finish().stdout)
}

func TestWasmRunsJailedAndAnswersToTheTaskAPI(t *testing.T) {
	n := wasmNode(t, sharedDaemon(t), "default")
	b := n.serve(steps("take=20", "spin"))
	process := fmt.Sprint("/proc/", b.Pid())
	for _, status := range must(filepath.Glob(process + "/task/*/status")) {
		for _, line := range []string{"Uid:\t65534\t65534\t65534\t0", "CapPrm:\t0000000000000002", "NoNewPrivs:\t1", "Seccomp:\t2"} {
			assert.Contains(t, read(status), line)
		}
	}
	assert.Contains(t, read(process+"/cgroup"), cgroupRoot+"/"+b.ID())
	assert.NotEqual(t, must(os.Readlink("/proc/self/ns/net")), must(os.Readlink(process+"/ns/net")))
	for _, fd := range must(filepath.Glob(process + "/fd/*")) {
		assert.Regexp(t, `^(pipe:|anon_inode:|/dev/null|/container$)`, must(os.Readlink(fd)))
	}
	assert.Greater(t, b.usage().memory, uint64(20<<20))

	_, err := b.addExec("true", nil, nil)
	n.requireRefused("exec.wasm", err)
	require.NoError(t, b.task.Pause(n.ctx))
	require.NoError(t, b.task.Resume(n.ctx))
	b.signal(syscall.SIGWINCH)
	b.signal(syscall.SIGTERM)
	assert.Equal(t, 143, b.finish().code)

	b = n.serve(steps("spin"))
	require.NoError(t, b.task.Pause(n.ctx))
	b.killShim()
}

func TestWasmKeepsItsLimits(t *testing.T) {
	n := wasmNode(t, sharedDaemon(t), "default").withProfile("wasm", "limits = { memory = '96MiB', pids = 1, lifetime = '"+fmt.Sprint(count(2, 20))+"s' }")
	require.NoError(t, os.RemoveAll("/var/cache/bulkhead/wasm"))
	assert.Equal(t, result{stdout: "take\n"}, n.run("", steps("take=20")), "compiling needs more than the limit")
	for step, reason := range map[string]string{"take=500": "out of memory", "spin": "lifetime of"} {
		b := n.define(newID(), "", steps(step)).start(nil)
		assert.Equal(t, 137, b.finish().code)
		assert.Contains(t, n.exitRecord(b.ID()).Reason, reason)
	}
}

func TestWasmHasItsLimitsInACgroupThatExists(t *testing.T) {
	n, id := wasmNode(t, sharedDaemon(t), "default").withProfile("wasm", limitsProfile), existingCgroup(t)
	n.define(id, "", steps("spin")).requireLimitsFollowUpdates(cgroupDirs(id)...)
}

func TestWasmCompilesOnceAndAgainIfItsCacheIsDamaged(t *testing.T) {
	n := wasmNode(t, sharedDaemon(t), "default")
	var file string
	cached := func() os.FileInfo {
		require.Equal(t, result{stdout: "ran\n"}, n.run("", steps("ran")))
		files := must(filepath.Glob(fmt.Sprintf("/var/cache/bulkhead/wasm/%x/*/*", sha256.Sum256([]byte(read(toolsDir+"/tool.wasm"))))))
		require.Len(t, files, 1)
		file = files[0]
		return must(os.Stat(file))
	}
	first := cached()
	assert.Equal(t, first.ModTime(), cached().ModTime())
	require.NoError(t, os.Truncate(file, first.Size()/2))
	assert.Equal(t, first.Size(), cached().Size())
	n.refusal("mount.protected", steps(), bind("/var/cache/bulkhead/wasm", "/cache"))
}

func TestWasmServesModulesAndNothingElse(t *testing.T) {
	n := newNode(t, sharedDaemon(t), "default")
	assert.Contains(t, n.refusal("backend.none", annotate("io.bulkhead.backend", "wasm")), "/bin/sh is not a WASI preview 1 module")
	module := func(code string) oci.SpecOpts {
		return oci.Compose(bind(write(t, t.TempDir()+"/m", "\x00asm\x01\x00\x00\x00"+code), "/m"), oci.WithProcessArgs("/m"))
	}
	assert.Contains(t, n.refusal("backend.none", annotate("io.bulkhead.backend", "gvisor"), module("")), "it cannot run the WebAssembly module /m; use wasm")
	assert.ErrorContains(t, n.define(newID(), "", module("\xff")).create(nil), "/m is not a WASI preview 1 command")
	assert.ErrorContains(t, n.define(newID(), "", module("")).create(nil), "exports no _start")
	assert.ErrorContains(t, n.define(newID(), "", annotate("io.bulkhead.backend", "wasm"), oci.WithProcessArgs("/absent")).create(nil), "no such file")
	const unreachable = "\x00"
	got := n.run("", module(startsWith(unreachable)))
	assert.Equal(t, 134, got.code)
	assert.Contains(t, got.stderr, "unreachable")
}

// startsWith returns the sections of a module whose _start is one instruction.
func startsWith(instruction string) string {
	return "\x01\x04\x01\x60\x00\x00" + "\x03\x02\x01\x00" + "\x07\x0a\x01\x06_start\x00\x00" + "\x0a\x05\x01\x03\x00" + instruction + "\x0b"
}
