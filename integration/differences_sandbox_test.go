package integration

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const (
	alone  = "alone"
	inAPod = "in a pod"

	probedMemory   = 256 << 20
	containerEnded = "the container ended"
)

// prober is a running "everyday serve". See integration/everyday for the protocol.
type prober struct {
	t        testing.TB
	requests *os.File
	answers  *os.File
	lines    *bufio.Reader
}

// newProber returns a prober, and the stdin and stdout for its process.
func newProber(t testing.TB) (p *prober, stdin, stdout *os.File) {
	stdin, requests, err := os.Pipe()
	require.NoError(t, err)
	answers, stdout, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() {
		for _, f := range []*os.File{requests, answers, stdin, stdout} {
			_ = f.Close()
		}
	})
	return &prober{t, requests, answers, bufio.NewReader(answers)}, stdin, stdout
}

// run runs a probe in a directory. askPeer carries out what a shared probe asks of its peer.
func (p *prober) run(name, dir string, askPeer func(action string) string) string {
	for request := name + " " + dir; ; {
		must(fmt.Fprintln(p.requests, request))
		require.NoError(p.t, p.answers.SetReadDeadline(time.Now().Add(waitTimeout*time.Duration(scaled(1, 5)))))
		line, err := p.lines.ReadString('\n')
		if err == io.EOF {
			return containerEnded
		}
		require.NoError(p.t, err, "%s in %s", name, dir)
		kind, text, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		if kind == "=" {
			return text
		}
		request = askPeer(text)
	}
}

// probedSandbox is a container as Docker runs it, or a pod as the kubelet does, with a prober in each container.
type probedSandbox struct {
	*host
	// work is the host's directory that is mounted at /work.
	work string
	// appSpec is the spec of the container that the probes run in.
	appSpec oci.SpecOpts
	app     *container
	// Only a pod has a sidecar.
	inApp, inSidecar, onHost *prober
}

func newProbedSandbox(h *host, placement string, opts ...oci.SpecOpts) *probedSandbox {
	t := h.TB
	s := &probedSandbox{host: h, work: t.TempDir()}
	require.NoError(t, os.Chmod(s.work, 0o755))
	program := filepath.Join(t.TempDir(), "everyday")
	shell(t, "cp "+toolsDir+"/everyday "+program)
	own := oci.Compose(bind(program, "/everyday", "ro"), bind(s.work, "/work"), editSpec(setProbedLimits), oci.Compose(opts...))

	if placement == alone {
		s.appSpec = oci.Compose(s.clientSpec("docker26-plain", t.TempDir(), nil), s.network(), own, oci.WithPidsLimit(200))
	} else {
		s.appSpec = oci.Compose(s.startCapturedPod(opts...), own)
		_, s.inSidecar = s.startProber(s.appSpec)
	}
	s.app, s.inApp = s.startProber(s.appSpec)

	var stdin, stdout *os.File
	s.onHost, stdin, stdout = newProber(t)
	cmd := exec.Command(program, "serve")
	cmd.Stdin, cmd.Stdout = stdin, stdout
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { killAndWait(cmd) })
	return s
}

func (s *probedSandbox) network() oci.SpecOpts {
	ns := newNetns(s)
	ns.run("ip link set lo up")
	return ns.spec()
}

func setProbedLimits(s *specs.Spec) {
	s.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 1024, Hard: 4096}}
	s.Linux.Resources.Memory = &specs.LinuxMemory{Limit: new(int64(probedMemory)), Swap: new(int64(probedMemory))}
	s.Linux.Resources.CPU = &specs.LinuxCPU{Quota: new(int64(200000)), Period: new(uint64(100000))}
}

// startProber starts a container whose init is a shell, with the prober as its child.
func (s *probedSandbox) startProber(spec oci.SpecOpts) (*container, *prober) {
	p, stdin, stdout := newProber(s)
	c := s.newContainer(newID(), "/everyday serve; exit", spec)
	c.start(cio.NewCreator(cio.WithStreams(stdin, stdout, &c.stderr)))
	exited := must(c.Wait(s.ctx))
	go func() {
		<-exited
		_ = stdout.Close()
	}()
	return c, p
}

// clientSpec gives a container a spec that was captured from a real client. The client's own files are made anew under
// dir, after rename has been applied to their paths.
func (s *probedSandbox) clientSpec(name, dir string, rename *strings.Replacer) oci.SpecOpts {
	text := readFile("../policy/testdata/specs/" + name + ".json")
	if rename != nil {
		text = rename.Replace(text)
	}
	return editSpec(func(spec *specs.Spec) {
		var captured specs.Spec
		require.NoError(s, json.Unmarshal([]byte(text), &captured))
		captured.Root.Path = spec.Root.Path
		captured.Process.Args, captured.Process.Env = spec.Process.Args, spec.Process.Env
		captured.Process.OOMScoreAdj = nil // Lowering it needs a capability that a nested host can lack.
		captured.Linux.CgroupsPath = spec.Linux.CgroupsPath
		captured.Hooks = nil
		if cgroupV2() {
			captured.Linux.Namespaces = append(captured.Linux.Namespaces, specs.LinuxNamespace{Type: specs.CgroupNamespace})
		}
		for i, m := range captured.Mounts {
			if m.Type == "bind" {
				captured.Mounts[i].Source = s.makeClientFile(filepath.Join(dir, m.Source))
			}
		}
		*spec = captured
	})
}

func (s *probedSandbox) makeClientFile(path string) string {
	if _, err := os.Stat(path); err == nil {
		return path
	}
	switch {
	case filepath.Base(path) == "shm":
		mountForTest(s, "shm", path, "tmpfs", unix.MS_NOEXEC|unix.MS_NOSUID|unix.MS_NODEV, "mode=1777,size=64m")
	case strings.Contains(path, "/volumes/"):
		require.NoError(s, os.MkdirAll(path, 0o755))
	default:
		writeFile(s, path, "")
	}
	return path
}

// startCapturedPod starts a pause container, and returns the spec of the pod's other containers, which have an emptyDir
// at /volume.
func (s *probedSandbox) startCapturedPod(opts ...oci.SpecOpts) oci.SpecOpts {
	var captured specs.Spec
	require.NoError(s, json.Unmarshal([]byte(readFile("../policy/testdata/specs/kubelet-plain-app.json")), &captured))
	id, uid, dir := newID(), captured.Annotations["io.kubernetes.cri.sandbox-uid"], s.TempDir()
	rename := strings.NewReplacer(captured.Annotations["io.kubernetes.cri.sandbox-id"], id)
	volume := s.makeClientFile(filepath.Join(dir, "var/lib/kubelet/pods", uid, "volumes/kubernetes.io~empty-dir/volume"))
	require.NoError(s, os.Chmod(volume, 0o777))

	podCgroup := cgroupRoot + "/pod" + uid
	s.makePodCgroup(podCgroup, 2*probedMemory)
	inPodCgroup := editSpec(func(spec *specs.Spec) {
		spec.Linux.CgroupsPath = podCgroup + "/" + filepath.Base(spec.Linux.CgroupsPath)
	})
	pause := s.newContainer(id, "exec sleep 10000", s.clientSpec("kubelet-plain-pause", dir, rename), s.network(),
		inPodCgroup, annotate("io.kubernetes.cri.sandbox-memory", fmt.Sprint(2*probedMemory)), oci.Compose(opts...)).start(nil)
	return oci.Compose(s.clientSpec("kubelet-plain-app", dir, rename), inPodCgroup, bind(volume, "/volume", "rprivate", "rw"),
		joinNamespaceOf(pause, specs.NetworkNamespace, "net"), joinNamespaceOf(pause, specs.IPCNamespace, "ipc"),
		joinNamespaceOf(pause, specs.UTSNamespace, "uts"))
}

// makePodCgroup makes the parent of a pod's cgroups, as the kubelet does.
func (s *probedSandbox) makePodCgroup(path string, memory int) {
	s.Cleanup(func() {
		for _, dir := range glob("/sys/fs/cgroup"+path, "/sys/fs/cgroup/*"+path) {
			_ = os.Remove(dir) // The host's check for leaks reports one that stays.
		}
	})
	if !cgroupV2() {
		writeFile(s, "/sys/fs/cgroup/memory"+path+"/memory.limit_in_bytes", fmt.Sprint(memory))
		return
	}
	writeFile(s, "/sys/fs/cgroup/cgroup.subtree_control", "+memory")
	writeFile(s, "/sys/fs/cgroup"+cgroupRoot+"/cgroup.subtree_control", "+memory")
	writeFile(s, "/sys/fs/cgroup"+path+"/memory.max", fmt.Sprint(memory))
}
