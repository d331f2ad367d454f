package integration

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const layerCheck = "[image.wasm-layer]"

// trapCode is the exit code of a program that traps. No client's own failure has it.
const trapCode = 134

// wasmPrograms are a tiny program for each engine, which traps.
var wasmPrograms = []struct{ backend, wasm string }{
	{"wasm", trappingModule},
	{"component", minimalComponent(runTraps)},
}

var (
	trappingModule = "\x00asm\x01\x00\x00\x00" + moduleWithStart("\x00")
	exitingModule  = "\x00asm\x01\x00\x00\x00" + moduleWithStart("\x01")
)

// layoutHost returns a host whose installed policy has a backend for Linux programs, and both engines for WebAssembly.
func layoutHost(t *testing.T, d *daemon, namespace string) *host {
	h := newHost(t, d, namespace).withProfile("runc", "waive = ['runc.version']")
	h.editPolicy(`["runc"]`, `["runc", "wasm", "component"]`)
	return h.installPolicy()
}

// pull pulls an image with ctr, and removes it when the test ends.
func (h *host) pull(reference string, flags ...string) string {
	// The transfer service takes neither another platform nor, in containerd 1.7, plain HTTP.
	if len(flags) > 0 || h.program != "containerd" {
		flags = append(flags, "--local")
	}
	got := h.ctr(nil, slices.Concat([]string{"image", "pull", "--plain-http"}, flags, []string{reference})...)
	require.Zero(h, got.code, got.stderr)
	h.Cleanup(func() { h.ctr(nil, "image", "rm", "--sync", reference) })
	return reference
}

// ctrRunImage runs an image with ctr. arguments follow the container's ID.
func (h *host) ctrRunImage(id, reference string, flags []string, arguments ...string) result {
	args := []string{"run", "--rm", "--runtime", runtimeName, "--cgroup", cgroupRoot + "/" + id}
	return h.ctr(nil, slices.Concat(args, flags, []string{reference, id}, arguments)...)
}

// layerCopies returns the copies of Wasm layers that are on disk.
func (h *host) layerCopies() []string {
	return glob(h.dir + "/root/io.containerd.runtime.v2.task/*/*/wasm-layer")
}

// requireRanLayer checks that the audit log's last admission is of the given layer, on the given backend.
func (h *host) requireRanLayer(backend, wasm string) {
	h.Helper()
	log := readFile(h.auditLog)
	admitted, _, _ := strings.Cut(log[max(0, strings.LastIndex(log, `"event":"admit"`)):], "\n")
	require.Contains(h, admitted, `"backend":"`+backend+`"`)
	require.Contains(h, admitted, "mounted the image's Wasm layer "+blob{data: wasm}.digest()+" read-only at /dev/wasm-layer")
}

func TestWasmLayerRunsThroughCtrOnTheEngineForItsFormat(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	registry := newWasmRegistry(t)
	for _, program := range []string{"containerd", "containerd-1.7"} {
		t.Run(program, func(t *testing.T) {
			h := layoutHost(t, ownDaemon(t, &daemon{program: program}), "default")
			for _, p := range wasmPrograms {
				for _, mediaType := range []string{wasmLayerType, runwasiLayerType} {
					image := h.pull(registry.tag(newID(), registry.runwasiImage(blob{mediaType, p.wasm})))
					got := h.ctrRunImage(newID(), image, nil)
					assert.Equal(t, trapCode, got.code, got.stderr)
					h.requireRanLayer(p.backend, p.wasm)
				}
			}
			assert.Empty(t, h.layerCopies())
		})
	}
}

func TestWasmLayerIsReadOnlyAndLeavesNothingBehind(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	registry := newWasmRegistry(t)
	h := layoutHost(t, sharedDaemon(t), "default")
	image := h.pull(registry.tag("1", registry.runwasiImage(blob{runwasiLayerType, readFile(toolsDir + "/tool.wasm")})))

	mounts := newWasmMounts(t)
	flags := []string{
		"--cwd", "/out",
		"--mount", "type=bind,options=rbind:ro,dst=/in,src=" + mounts.in,
		"--mount", "type=bind,options=rbind,dst=/out,src=" + mounts.out,
	}
	mounts.verify(t, h.ctrRunImage(newID(), image, flags, append([]string{"tool.wasm"}, mounts.moduleArgs()...)...))
	assert.ElementsMatch(t, []string{"made", "new", "relative"}, dirNames(t, mounts.out))
	for _, flags := range [][]string{nil, {"--read-only", "--user", "1000:1000"}} {
		assert.Equal(t, result{stdout: "failed\n"}, h.ctrRunImage(newID(), image, flags, "any-name", "write=/dev/wasm-layer"))
	}

	h.image = must(h.client.GetImage(h.ctx, image))
	c := h.newContainer(newID(), "", moduleArgs("spin"))
	must(h.client.ContainerService().Update(h.ctx, containers.Container{ID: c.meta.ID(), Image: image}, "image"))
	c.start(nil).awaitOutput("ready")
	assert.Len(t, h.layerCopies(), 1)
	c.killShim()
	eventually(t, "the copy to be removed", func() bool { return len(h.layerCopies()) == 0 })
}

// A profile with secrets has its policy asked twice, and the layer is copied once.
func TestWasmLayerRunsUnderAProfileWithSecrets(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	registry := newWasmRegistry(t)
	settings := "network.egress = 'public'\n" + secretTable("KEY", "", "api.test")
	h := newHost(t, sharedDaemon(t), "default").withProfile("wasm", settings).installPolicy()
	image := h.pull(registry.tag("1", registry.runwasiImage(blob{runwasiLayerType, readFile(toolsDir + "/tool.wasm")})))

	key := newRealKey()
	got := h.ctrRunImage(newID(), image, []string{"--env", "KEY=" + key}, "tool.wasm", "env=KEY")
	assert.Regexp(t, "^"+keyPrefix+"[A-Za-z0-9]+\n$", got.stdout, got.stderr)
	assert.NotContains(t, got.stdout, key)
}

// The test plays the shim, and a containerd that never answers.
func TestWasmLayerHelperExitsWhenItsShimIsGone(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	const address = "/run/silent-containerd.sock"
	listener := must(net.Listen("unix", address))
	defer listener.Close()
	fds := must(syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0))
	shimEnd, helperEnd := os.NewFile(uintptr(fds[0]), "shim"), os.NewFile(uintptr(fds[1]), "helper")
	defer helperEnd.Close()
	output := must(os.Create(t.TempDir() + "/layer"))
	defer output.Close()

	var stderr strings.Builder
	helper := exec.Command(binDir+"/bulkhead", "wasm-layer")
	helper.ExtraFiles = []*os.File{helperEnd, output}
	helper.Stderr = &stderr
	require.NoError(t, helper.Start())
	must(fmt.Fprintf(shimEnd, `{"Version":1,"Address":%q,"Namespace":"default","ID":"c"}`+"\n", address))
	defer must(listener.Accept()).Close()

	require.NoError(t, shimEnd.Close())
	assert.EqualError(t, helper.Wait(), "exit status 2")
	assert.Contains(t, stderr.String(), "context canceled", "it must not have waited for gRPC to time out")
}

func TestWasmLayerThatCannotBeUsedIsRefused(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	registry := newWasmRegistry(t)
	h := layoutHost(t, sharedDaemon(t), "default")
	pull := func(layers ...blob) string { return h.pull(registry.tag(newID(), registry.runwasiImage(layers...))) }
	requireRefused := func(image, message string) {
		t.Helper()
		got := h.ctrRunImage(newID(), image, nil)
		assert.Contains(t, got.stderr, layerCheck)
		assert.Contains(t, got.stderr, message)
		assert.Empty(t, h.layerCopies())
	}
	layer := blob{wasmLayerType, exitingModule}

	requireRefused(pull(layer, blob{runwasiLayerType, trappingModule}), "the image has 2 Wasm layers")
	requireRefused(pull(blob{wasmLayerType, "\x1f\x8b"}), "neither a WebAssembly module nor a component")

	// A layer of another type is not in the way.
	image := pull(blob{"application/vnd.example.settings+json", "{}"}, layer)
	require.Equal(t, result{}, h.ctrRunImage(newID(), image, nil))
	stored := filepath.Join(h.dir, "root/io.containerd.content.v1.content/blobs", strings.Replace(layer.digest(), ":", "/", 1))
	for _, damaged := range []string{trappingModule, exitingModule[:10]} {
		require.NoError(t, os.WriteFile(stored, []byte(damaged), 0o444))
		requireRefused(image, "does not match its digest")
	}
	require.NoError(t, os.WriteFile(stored, []byte(exitingModule), 0o444))

	// The size is refused before anything is read, so only the manifest needs to have it.
	manifest := registry.runwasiImage(layer)
	manifest.data = strings.Replace(manifest.data, fmt.Sprintf(`"size":%d}]`, len(layer.data)), `"size":536870913}]`, 1)
	requireRefused(h.replaceManifest(pull(layer), manifest), "has 536870913 bytes; make it at most 512 MiB")

	require.Zero(t, h.ctr(nil, "content", "rm", layer.digest()).code)
	requireRefused(image, "remove the image and pull it again")
}

// replaceManifest gives an image a manifest that no registry could serve.
func (h *host) replaceManifest(name string, manifest blob) string {
	ctx, done, err := h.client.WithLease(h.ctx)
	require.NoError(h, err)
	defer func() { require.NoError(h, done(ctx)) }()

	store := h.client.ContentStore()
	target := must(h.client.ImageService().Get(ctx, name)).Target
	labels := must(store.Info(ctx, target.Digest)).Labels
	target.Digest = target.Digest.Algorithm().FromString(manifest.data)
	target.Size = int64(len(manifest.data))
	require.NoError(h, content.WriteBlob(ctx, store, name, strings.NewReader(manifest.data), target, content.WithLabels(labels)))
	must(h.client.ImageService().Update(ctx, images.Image{Name: name, Target: target}, "target"))
	return name
}

func TestWasmLayerLookupLeavesAMissingProgramItsError(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := layoutHost(t, sharedDaemon(t), "default")
	// Under this profile, nothing looks for a layer.
	plain := newHost(t, sharedDaemon(t), "default").withProfile("runc", "")
	want := plain.ctrRunImage(newID(), imageName, []string{"--runtime-config-path", plain.policy}, "/absent")
	require.Contains(t, want.stderr, `exec: "/absent": stat /absent: no such file or directory`)
	assert.Equal(t, want, h.ctrRunImage(newID(), imageName, nil, "/absent"))

	// This container's record names no image.
	err := h.newContainer(newID(), "", oci.WithProcessArgs("/absent")).create(nil)
	assert.ErrorContains(t, err, `exec: "/absent": stat /absent: no such file or directory`)
	assert.Empty(t, h.layerCopies())
}

func TestWasmLayerOfAnIndexIsOnlyForItsOwnPlatform(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	registry := newWasmRegistry(t)
	h := layoutHost(t, sharedDaemon(t), "default")
	module := registry.runwasiImage(blob{wasmLayerType, trappingModule})
	index := registry.index(map[string]blob{
		"linux/" + runtime.GOARCH: registry.busybox(t),
		"wasip1/wasm":             module,
		"wasip2/wasm":             registry.runwasiImage(blob{wasmLayerType, minimalComponent(runFails)}),
	})
	image := registry.tag("all", index)
	wasip1 := []string{"--platform", "wasip1/wasm"}

	h.pull(image, wasip1...)
	h.pull(image)
	assert.Equal(t, trapCode, h.ctrRunImage(newID(), image, wasip1).code)
	h.requireRanLayer("wasm", trappingModule)
	assert.Contains(t, h.ctrRunImage(newID(), image, nil, "/absent").stderr, "stat /absent: no such file or directory")

	h.pull(image, "--platform", "wasip2/wasm")
	assert.Contains(t, h.ctrRunImage(newID(), image, wasip1).stderr, "a Wasm layer for each of 2 platforms")
	assert.Equal(t, trapCode, h.ctrRunImage(newID(), h.pull(registry.host+"/tool@"+module.digest()), nil).code)
}

// ctr makes no container of an artifact, and this is what docs/wasm-images.md says to do instead.
func TestWasmArtifactRunsThroughCtrOnceItsLayerIsAFile(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	registry := newWasmRegistry(t)
	h := layoutHost(t, sharedDaemon(t), "default")
	image := h.pull(registry.tag("1", registry.artifact(trappingModule)))
	assert.Contains(t, h.ctrRunImage(newID(), image, nil, "tool.wasm").stderr, "unknown image config media type")

	got := h.ctrRunImage(newID(), h.extractLayer(image), []string{"--rootfs"}, "/tool.wasm")
	assert.Equal(t, trapCode, got.code, got.stderr)
}

// extractLayer returns a directory that has an image's Wasm layer as tool.wasm.
func (h *host) extractLayer(reference string) string {
	tree := h.ctr(nil, "image", "inspect", reference).stdout
	found := regexp.MustCompile(`application/wasm @(sha256:\w+)`).FindStringSubmatch(tree)
	require.NotNil(h, found, tree)
	root := h.TempDir()
	writeFile(h, root+"/tool.wasm", h.ctr(nil, "content", "get", found[1]).stdout)
	return root
}

func TestClientNerdctlRunsAWasmLayer(t *testing.T) {
	needClients(t)
	registry := newWasmRegistry(t)
	cli := &client{layoutHost(t, startNerdctl(t), "default"), t, []string{"nerdctl"}}
	for _, p := range wasmPrograms {
		image := registry.tag(p.backend, registry.runwasiImage(blob{runwasiLayerType, p.wasm}))
		cli.do("pull", image)
		assert.Equal(t, trapCode, cli.try(nil, runOnBulkhead("--rm", "--network", "none", image)...).code)
		cli.requireRanLayer(p.backend, p.wasm)
	}

	artifact := registry.tag("artifact", registry.artifact(exitingModule))
	assert.Contains(t, cli.try(nil, "pull", artifact).stderr, "unknown media type")
	root := cli.extractLayer(cli.pull(artifact))
	cli.do(runOnBulkhead("--rm", "--network", "none", "--rootfs", root, "/tool.wasm")...)

	// A container runs the same layer again, and never that of a later image with the same tag.
	image := registry.tag("latest", registry.runwasiImage(blob{runwasiLayerType, exitingModule}))
	cli.do("pull", image)
	t.Cleanup(func() { cli.do("rm", "-f", "kept") })
	cli.do(runOnBulkhead("--name", "kept", "--network", "none", image)...)
	cli.do("start", "--attach", "kept")
	cli.do("pull", registry.tag("latest", registry.runwasiImage(blob{runwasiLayerType, trappingModule})))
	assert.Contains(t, cli.try(nil, "start", "--attach", "kept").stderr, "is no longer the image that")
}

func TestClientDockerRunsAWasmLayerFromContainerdsImageStore(t *testing.T) {
	needClients(t)
	registry := newWasmRegistry(t)
	const imageStore = `"features": {"containerd-snapshotter": true},`
	settings := strings.Replace(readFile("../contrib/docker/daemon.json"), "{", "{"+imageStore, 1)
	d, docker := startDocker(t, "--data-root", t.TempDir(), "--config-file", writeFile(t, t.TempDir()+"/daemon.json", settings))
	cli := &client{layoutHost(t, d, "moby"), t, docker}
	for _, p := range wasmPrograms {
		for _, manifest := range []blob{registry.artifact(p.wasm), registry.runwasiImage(blob{runwasiLayerType, p.wasm})} {
			image := registry.tag(newID(), manifest)
			cli.do("pull", image)
			got := cli.try(nil, runOnBulkhead("--rm", image, "tool.wasm")...)
			assert.Equal(t, trapCode, got.code, got.stderr)
			cli.requireRanLayer(p.backend, p.wasm)
		}
	}
	assert.Equal(t, 127, cli.try(nil, runOnBulkhead("--rm", imageName, "/absent")...).code)

	// A container keeps its layer when its image's tag moves. Without another tag, Docker would drop the old image.
	image := registry.tag("latest", registry.artifact(exitingModule))
	cli.do("pull", image)
	cli.do("tag", image, "example.test/tool:old")
	t.Cleanup(func() { cli.do("rm", "-f", "kept") })
	cli.do(runOnBulkhead("--name", "kept", image, "tool.wasm")...)
	cli.do("pull", registry.tag("latest", registry.artifact(trappingModule)))
	cli.do("start", "--attach", "kept")
	cli.requireRanLayer("wasm", exitingModule)
}

// wasmPod is a CRI pod on one of the engines.
type wasmPod struct {
	*host
	id     string
	config *cri.PodSandboxConfig
}

func (h *host) newWasmPod(backend string) *wasmPod {
	config := &cri.PodSandboxConfig{
		Metadata:    &cri.PodSandboxMetadata{Name: backend, Namespace: "team", Uid: newID()},
		Annotations: map[string]string{"io.bulkhead.backend": backend},
		Linux:       &cri.LinuxPodSandboxConfig{CgroupParent: cgroupRoot},
	}
	pod := &wasmPod{host: h, config: config}
	runPod := &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: "bulkhead"}
	pod.id = must(pod.runtime().RunPodSandbox(h.ctx, runPod)).GetPodSandboxId()
	h.Cleanup(func() {
		must(pod.runtime().RemovePodSandbox(h.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod.id}))
	})
	return pod
}

func (p *wasmPod) runtime() cri.RuntimeServiceClient {
	return cri.NewRuntimeServiceClient(p.client.Conn().(*grpc.ClientConn))
}

// pullImage returns the image's ID.
func (p *wasmPod) pullImage(reference string) string {
	service := cri.NewImageServiceClient(p.client.Conn().(*grpc.ClientConn))
	return must(service.PullImage(p.ctx, &cri.PullImageRequest{Image: &cri.ImageSpec{Image: reference}})).GetImageRef()
}

// createContainer returns the container's ID.
func (p *wasmPod) createContainer(image string, command ...string) string {
	config := &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: newID()},
		Image:    &cri.ImageSpec{Image: image},
		Command:  command,
	}
	create := &cri.CreateContainerRequest{PodSandboxId: p.id, SandboxConfig: p.config, Config: config}
	return must(p.runtime().CreateContainer(p.ctx, create)).GetContainerId()
}

// runContainer returns the exit code, or the reason why the container did not start.
func (p *wasmPod) runContainer(id string) (string, int) {
	if _, err := p.runtime().StartContainer(p.ctx, &cri.StartContainerRequest{ContainerId: id}); err != nil {
		return err.Error(), -1
	}
	var status *cri.ContainerStatus
	eventually(p, "the exit", func() bool {
		status = must(p.runtime().ContainerStatus(p.ctx, &cri.ContainerStatusRequest{ContainerId: id})).GetStatus()
		return status.GetState() == cri.ContainerState_CONTAINER_EXITED
	})
	return "", int(status.GetExitCode())
}

func TestClientCRIRunsAWasmLayer(t *testing.T) {
	needClients(t)
	registry := newWasmRegistry(t)
	h := layoutHost(t, criDaemon(t, ""), "k8s.io")
	registry.serveCRI(t, h.daemon)

	for _, p := range wasmPrograms {
		pod := h.newWasmPod(p.backend)
		artifact := pod.pullImage(registry.tag(newID(), registry.artifact(p.wasm)))
		image := pod.pullImage(registry.tag(newID(), registry.runwasiImage(blob{runwasiLayerType, p.wasm})))
		for _, id := range []string{pod.createContainer(artifact, "tool.wasm"), pod.createContainer(image)} {
			failure, code := pod.runContainer(id)
			assert.Equal(t, trapCode, code, failure)
			h.requireRanLayer(p.backend, p.wasm)
		}
	}

	// A container keeps its layer when its image's tag moves.
	pod := h.newWasmPod("wasm")
	image := pod.pullImage(registry.tag("latest", registry.artifact(exitingModule)))
	created := pod.createContainer(image, "tool.wasm")
	pod.pullImage(registry.tag("latest", registry.artifact(trappingModule)))
	failure, code := pod.runContainer(created)
	assert.Zero(t, code, failure)

	// An image with the same config and another layer has the same ID, and must not run in the first one's place.
	twin := registry.manifest(artifactConfig(exitingModule), blob{wasmLayerType, trappingModule})
	require.Equal(t, image, pod.pullImage(registry.tag("twin", twin)))
	failure, _ = pod.runContainer(pod.createContainer(image, "tool.wasm"))
	assert.Contains(t, failure, layerCheck+": the image's config does not name its Wasm layer")
}

func TestClientKubernetesRunsAWasmArtifact(t *testing.T) {
	needKubernetes(t)
	skipWithoutCondaTool(t, kubernetesBin+"kubelet")
	registry := newWasmRegistry(t)
	d := criDaemon(t, "")
	registry.serveCRI(t, d)
	kubectl := startKubernetes(t, d.socket(), "--disable-admission-plugins=ServiceAccount").kubectl
	cli := &client{layoutHost(t, d, "k8s.io"), t, kubectl}
	cli.backend = "bulkhead"
	cli.apply("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: bulkhead}, handler: bulkhead}")

	for _, p := range wasmPrograms {
		image := registry.tag(p.backend, registry.artifact(p.wasm))
		spec := fmt.Sprintf("containers: [{name: tool, image: %q, command: [tool]}]", image)
		pod := cli.pod("io.bulkhead.backend: "+p.backend, spec)
		cli.awaitStatus(pod, "containerStatuses[0].state.terminated.exitCode", fmt.Sprint(trapCode))
		cli.requireRanLayer(p.backend, p.wasm)
	}
}
