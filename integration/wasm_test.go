package integration

import (
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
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

// wasmHost returns a host with the built-in policy, and the image of the module in tool/.
func wasmHost(t testing.TB, d *daemon, namespace string) *host {
	h := newHost(t, d, namespace)
	archive := filepath.Join(t.TempDir(), "tool.tar")
	require.Zero(t, runCommand(nil, "./mkimage", archive, toolsDir+"/tool.wasm").code)
	require.Zero(t, h.ctr(nil, "image", "import", "--local", archive).code)
	h.image = must(h.client.GetImage(h.ctx, toolImage))
	return h
}

func moduleArgs(list ...string) oci.SpecOpts {
	return oci.WithProcessArgs(append([]string{"tool.wasm"}, list...)...)
}

// wasmMounts are a directory to read, one to write, and a canary beside them that symlinks in both point to.
type wasmMounts struct{ in, out, canary string }

func newWasmMounts(t *testing.T) wasmMounts {
	dir := t.TempDir()
	mounts := wasmMounts{dir + "/in", dir + "/out", writeFile(t, dir+"/canary", "secret")}
	writeFile(t, mounts.in+"/file", "granted")
	// Like a user's project directory, the writable one does not belong to root.
	require.NoError(t, os.Mkdir(mounts.out, 0o755))
	require.NoError(t, os.Chown(mounts.out, 1000, 1000))
	require.NoError(t, os.Symlink(mounts.canary, mounts.in+"/absolute"))
	require.NoError(t, os.Symlink("../canary", mounts.out+"/relative"))
	return mounts
}

func (mounts wasmMounts) moduleArgs() []string {
	return []string{
		"read=/in/file", "write=/out/new", "write=/in/new", "write=/in/file", "read=" + mounts.canary, "read=/in/absolute",
		"read=/out/relative", "read=/in/../../canary",
		"link=../../../../../../.." + mounts.canary + ",/out/made", "read=/out/made", "write=/out/made",
		"read=/proc/self/environ", "exit=7",
	}
}

func (mounts wasmMounts) verify(t *testing.T, got result) {
	assert.Equal(t, "granted\nwritten\n"+strings.Repeat("failed\n", 6)+"linked\n"+strings.Repeat("failed\n", 3),
		got.stdout, got.stderr)
	assert.Equal(t, 7, got.code)
	assert.Equal(t, []string{"by the module", "granted", "secret"}, []string{
		readFile(mounts.out + "/new"), readFile(mounts.in + "/file"), readFile(mounts.canary),
	})
	assert.NoFileExists(t, mounts.in+"/new")
}

func TestWasmThroughCtrSeesOnlyItsMounts(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := wasmHost(t, sharedDaemon(t), "default")
	mounts := newWasmMounts(t)
	id := newID()
	args := []string{
		"run", "--rm", "--runtime", runtimeName, "--cgroup", cgroupRoot + "/" + id,
		"--mount", "type=bind,options=rbind:ro,dst=/in,src=" + mounts.in,
		"--mount", "type=bind,options=rbind,dst=/out,src=" + mounts.out,
		toolImage, id, "tool.wasm",
	}
	mounts.verify(t, h.ctr(nil, append(args, mounts.moduleArgs()...)...))
	admitted := h.auditRecords(id)[0]
	assert.Equal(t, []string{"wasm", "none"}, []string{admitted.Backend, admitted.Egress})
}

func TestClientNerdctlRunsAModule(t *testing.T) {
	needClients(t)
	h := wasmHost(t, sharedDaemon(t), "default")
	mounts := newWasmMounts(t)
	args := slices.Concat(
		[]string{"--address", h.socket(), "--cni-path", "/usr/lib/cni", "--cgroup-manager", "cgroupfs"},
		runOnBulkhead("--rm", "-v", mounts.in+":/in:ro", "-v", mounts.out+":/out", toolImage),
		mounts.moduleArgs(),
	)
	mounts.verify(t, runCommand(nil, "nerdctl", args...))
}

func TestClientCRIRunsAModuleInAPodThatNamesWasm(t *testing.T) {
	needClients(t)
	d := criDaemon(t, "")
	h := wasmHost(t, d, "k8s.io")
	mounts := newWasmMounts(t)
	logs := t.TempDir()
	runtime := cri.NewRuntimeServiceClient(d.client.Conn().(*grpc.ClientConn))
	config := &cri.PodSandboxConfig{
		Metadata:     &cri.PodSandboxMetadata{Name: "tool", Namespace: "team", Uid: "1"},
		LogDirectory: logs,
		Annotations:  map[string]string{"io.bulkhead.backend": "wasm"},
		Linux:        &cri.LinuxPodSandboxConfig{CgroupParent: cgroupRoot},
	}
	runPod := &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: "bulkhead"}
	pod := must(runtime.RunPodSandbox(h.ctx, runPod)).GetPodSandboxId()
	defer func() { must(runtime.RemovePodSandbox(h.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod})) }()

	module := &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "tool"},
		Image:    &cri.ImageSpec{Image: toolImage},
		Args:     mounts.moduleArgs(),
		LogPath:  "0.log",
		Mounts: []*cri.Mount{
			{HostPath: mounts.in, ContainerPath: "/in", Readonly: true},
			{HostPath: mounts.out, ContainerPath: "/out"},
		},
	}
	create := &cri.CreateContainerRequest{PodSandboxId: pod, SandboxConfig: config, Config: module}
	id := must(runtime.CreateContainer(h.ctx, create)).GetContainerId()
	must(runtime.StartContainer(h.ctx, &cri.StartContainerRequest{ContainerId: id}))

	var status *cri.ContainerStatus
	eventually(t, "the exit", func() bool {
		status = must(runtime.ContainerStatus(h.ctx, &cri.ContainerStatusRequest{ContainerId: id})).GetStatus()
		return status.GetState() == cri.ContainerState_CONTAINER_EXITED
	})
	mounts.verify(t, result{
		stdout: regexp.MustCompile(`(?m)^\S+ stdout F `).ReplaceAllString(readFile(logs+"/0.log"), ""),
		code:   int(status.GetExitCode()),
	})
	assert.Equal(t, "wasm", h.auditRecords(pod)[0].Backend)
}

func TestWasmGetsItsProcessAndNoNetwork(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := wasmHost(t, sharedDaemon(t), "default")
	server := must(net.Listen("tcp", "127.0.0.1:0"))
	defer server.Close()
	c := h.newContainer(newID(), "",
		moduleArgs("env=GREETING", "stdin", "write=note", "read=/work/note", "read=/secret", "dial="+server.Addr().String()),
		oci.WithEnv([]string{"GREETING=hello"}), oci.WithProcessCwd("/work"),
		bind(writeFile(t, t.TempDir()+"/secret", "secret"), "/secret"),
		editSpec(func(s *specs.Spec) {
			s.Process.Args[0] = "/tool.wasm"
			s.Linux.MaskedPaths = append(s.Linux.MaskedPaths, "/secret")
		}))
	c.start(c.ioCreator(strings.NewReader("input")))
	require.NoError(t, c.CloseIO(h.ctx, containerd.WithStdinCloser))
	assert.Equal(t, result{stdout: "hello\ninput\nwritten\nby the module\n\nfailed\n"}, c.finish())

	assert.Equal(t, "failed\n", h.run("", moduleArgs("write=/note"), oci.WithRootFSReadonly()).stdout)
	assert.Equal(t, "failed\n", h.run("", moduleArgs("write=/note"), oci.WithUIDGID(1000, 1000)).stdout)
	c = h.newContainer(newID(), "", moduleArgs("shown"), oci.WithTTY)
	assert.Equal(t, "shown\r\n", c.start(c.ioCreator(nil, cio.WithTerminal)).finish().stdout)
}

func TestWasmRunsJailedAndAnswersToTheTaskAPI(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := wasmHost(t, sharedDaemon(t), "default")
	c := h.startIdle(moduleArgs("take=20", "spin"))
	procDir := fmt.Sprint("/proc/", c.Pid())
	for _, status := range must(filepath.Glob(procDir + "/task/*/status")) {
		for _, line := range []string{
			"Uid:\t65534\t65534\t65534\t0", "CapPrm:\t0000000000000002", "NoNewPrivs:\t1", "Seccomp:\t2",
		} {
			assert.Contains(t, readFile(status), line)
		}
	}
	assert.Contains(t, readFile(procDir+"/cgroup"), cgroupRoot+"/"+c.ID())
	assert.NotEqual(t, must(os.Readlink("/proc/self/ns/net")), must(os.Readlink(procDir+"/ns/net")))
	for _, fd := range must(filepath.Glob(procDir + "/fd/*")) {
		assert.Regexp(t, `^(pipe:|anon_inode:|/dev/null|/container$)`, must(os.Readlink(fd)))
	}
	assert.Greater(t, c.usage().memory, uint64(20<<20))

	_, err := c.addExec("true", nil, nil)
	h.requireRefused("exec.wasm", err)
	require.NoError(t, c.task.Pause(h.ctx))
	require.NoError(t, c.task.Resume(h.ctx))
	c.signal(syscall.SIGWINCH)
	c.signal(syscall.SIGTERM)
	assert.Equal(t, 143, c.finish().code)

	c = h.startIdle(moduleArgs("spin"))
	require.NoError(t, c.task.Pause(h.ctx))
	c.killShim()
}

func TestWasmKeepsItsLimits(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := wasmHost(t, sharedDaemon(t), "default").
		withProfile("wasm", "limits = { memory = '96MiB', pids = 1, lifetime = '"+fmt.Sprint(scaled(2, 20))+"s' }")
	require.NoError(t, os.RemoveAll("/var/cache/bulkhead/wasm"))
	assert.Equal(t, result{stdout: "take\n"}, h.run("", moduleArgs("take=20")), "compiling needs more than the limit")
	for step, reason := range map[string]string{"take=500": "out of memory", "spin": "lifetime of"} {
		c := h.newContainer(newID(), "", moduleArgs(step)).start(nil)
		assert.Equal(t, 137, c.finish().code)
		assert.Contains(t, h.exitRecord(c.ID()).Reason, reason)
	}
}

func TestWasmHasItsLimitsInACgroupThatExists(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := wasmHost(t, sharedDaemon(t), "default").withProfile("wasm", limitsProfile)
	id := existingCgroup(t)
	h.newContainer(id, "", moduleArgs("spin")).requireLimitsFollowUpdates(cgroupDirs(id)...)
}

func TestWasmHasItsLimitsUnderTheSystemdDriver(t *testing.T) {
	needSystemd(t)
	h := wasmHost(t, sharedDaemon(t), "default").withProfile("wasm", limitsProfile)
	id := newID()
	c := h.newContainer(id, "", moduleArgs("spin"), oci.WithCgroup("bulkhead.slice:test:"+id))
	c.requireLimitsFollowUpdates("/sys/fs/cgroup/bulkhead.slice/test-" + id + ".scope")
}

func TestWasmCompilesOnceAndAgainIfItsCacheIsDamaged(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := wasmHost(t, sharedDaemon(t), "default")
	var file string
	cached := func() os.FileInfo {
		require.Equal(t, result{stdout: "ran\n"}, h.run("", moduleArgs("ran")))
		digest := sha256.Sum256([]byte(readFile(toolsDir + "/tool.wasm")))
		files := glob(fmt.Sprintf("/var/cache/bulkhead/wasm/%x/*/*", digest))
		require.Len(t, files, 1)
		file = files[0]
		return must(os.Stat(file))
	}
	first := cached()
	assert.Equal(t, first.ModTime(), cached().ModTime())
	require.NoError(t, os.Truncate(file, first.Size()/2))
	assert.Equal(t, first.Size(), cached().Size())
	h.requireCreateRefused("mount.protected", moduleArgs(), bind("/var/cache/bulkhead/wasm", "/cache"))
}

func TestWasmServesModulesAndNothingElse(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default")
	assert.Contains(t, h.requireCreateRefused("backend.none", annotate("io.bulkhead.backend", "wasm")),
		"/bin/sh is not a WASI preview 1 module")
	module := func(code string) oci.SpecOpts {
		return oci.Compose(bind(writeFile(t, t.TempDir()+"/m", "\x00asm\x01\x00\x00\x00"+code), "/m"),
			oci.WithProcessArgs("/m"))
	}
	assert.Contains(t, h.requireCreateRefused("backend.none", annotate("io.bulkhead.backend", "gvisor"), module("")),
		"it cannot run the WebAssembly module /m; use wasm")
	assert.ErrorContains(t, h.newContainer(newID(), "", module("\xff")).create(nil), "/m is not a WASI preview 1 command")
	assert.ErrorContains(t, h.newContainer(newID(), "", module("")).create(nil), "exports no _start")
	absent := h.newContainer(newID(), "", annotate("io.bulkhead.backend", "wasm"), oci.WithProcessArgs("/absent"))
	assert.ErrorContains(t, absent.create(nil), "no such file")

	const unreachable = "\x00"
	got := h.run("", module(moduleWithStart(unreachable)))
	assert.Equal(t, 134, got.code)
	assert.Contains(t, got.stderr, "unreachable")
}

// moduleWithStart returns the sections of a module whose _start is one instruction.
func moduleWithStart(instruction string) string {
	const (
		typeSection     = "\x01\x04\x01\x60\x00\x00"
		functionSection = "\x03\x02\x01\x00"
		exportSection   = "\x07\x0a\x01\x06_start\x00\x00"
	)
	codeSection := "\x0a\x05\x01\x03\x00" + instruction + "\x0b"
	return typeSection + functionSection + exportSection + codeSection
}
