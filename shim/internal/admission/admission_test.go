package admission

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/gvisor"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

const specDir = "../../../policy/testdata/specs/"

// testPolicy has gVisor's program at a path that every machine has, since nothing is run.
const testPolicy = "version = 1\nbackends.gvisor.path = '/bin/sh'\n"

func testGate(t testing.TB, text string) *Admitter {
	parsed, err := policy.Parse([]byte(text))
	require.NoError(t, err)
	return &Admitter{Policy: Policy{Policy: parsed}, Backends: []backends.Backend{gvisor.New()}}
}

func tempDir(t testing.TB) string {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	return dir
}

// randomPath has a few short names in it, so that paths and symlinks often meet.
func randomPath(dice *rand.Rand, parts ...string) string {
	var path []string
	for range 1 + dice.IntN(4) {
		path = append(path, parts[dice.IntN(len(parts))])
	}
	return strings.Join(path, "/")
}

// growTree fills root with folders and symlinks. Absolute ones start with prefix.
func growTree(dice *rand.Rand, root, prefix string, parts ...string) {
	dirs := []string{root}
	for range 40 {
		path := filepath.Join(dirs[dice.IntN(len(dirs))], string(rune('a'+dice.IntN(4))))
		if dice.IntN(2) == 0 && os.Mkdir(path, 0o755) == nil {
			dirs = append(dirs, path)
		} else {
			_ = os.Symlink([]string{"", prefix + "/"}[dice.IntN(2)]+randomPath(dice, parts...), path) // the name may be taken
		}
	}
}

func kernelResolves(dir int, path string, how uint64) (string, error) {
	fd, err := unix.Openat2(dir, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: how})
	if errors.Is(err, unix.EAGAIN) {
		return kernelResolves(dir, path, how)
	}
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	return os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
}

func TestPathsResolveAsTheKernelResolvesThem(t *testing.T) {
	dice := rand.New(rand.NewPCG(3, 4))
	parts := []string{"a", "b", "c", "d", "..", "."}
	g := testGate(t, testPolicy+"profiles.sandboxed.mode = 'audit'")
	spec, err := ReadSpec(specDir + "ctr-plain.json")
	require.NoError(t, err)
	agreed, loops := 0, 0
	for range 40 {
		bundle, onNode := tempDir(t), tempDir(t)
		rootfs := filepath.Join(bundle, "rootfs")
		require.NoError(t, os.Mkdir(rootfs, 0o755))
		growTree(dice, rootfs, "", parts...)
		growTree(dice, onNode, onNode, parts...)
		root, err := os.Open(rootfs)
		require.NoError(t, err)
		var node mounts.Resolver
		for range 60 {
			path := "/" + randomPath(dice, parts...)
			if want, err := kernelResolves(unix.AT_FDCWD, onNode+path, 0); err == nil {
				require.Equal(t, want, node.Locate(onNode+path).Path, "on the node")
			}

			spec.Mounts = []specs.Mount{{Type: "tmpfs", Destination: path}}
			ticket := g.Admit(t.Context(), policy.Request{Bundle: bundle, Spec: spec}, nil)
			ticket.Close()
			switch want, err := kernelResolves(int(root.Fd()), path, unix.RESOLVE_IN_ROOT); {
			case err == nil:
				require.Empty(t, ticket.Violations, path)
				require.Equal(t, want, filepath.Join(rootfs, ticket.Spec.Mounts[0].Destination), "%s in %s", path, rootfs)
				agreed++
			case errors.Is(err, unix.ELOOP):
				require.Contains(t, ticket.Refusal(), "[path.unresolved]", path)
				loops++
			}
		}
		require.NoError(t, root.Close())
	}
	require.Greater(t, agreed, 400)
	require.Greater(t, loops, 100)
}

func TestOptions(t *testing.T) {
	body := func(text string) proto.Message { return &runtimeoptions.Options{ConfigBody: []byte(text)} }
	for _, c := range []struct {
		message proto.Message
		want    Options
		refusal string
	}{
		{message: &runtimeoptions.Options{ConfigPath: "/p.toml"}, want: Options{ConfigPath: "/p.toml"}},
		{message: body("ConfigPath = '/p.toml'\nSystemdCgroup = true"), want: Options{ConfigPath: "/p.toml", SystemdCgroup: true}},
		{message: &runcoptions.Options{IoUid: 5, IoGid: 6, SystemdCgroup: true, ShimCgroup: "/s"}, want: Options{IoUID: 5, IoGID: 6, SystemdCgroup: true, ShimCgroup: "/s"}},
		{message: body("Policy = '/p.toml'"), refusal: "[runtime.options]: Policy is not a runtime option of bulkhead; use ConfigPath"},
		{message: body("not toml"), refusal: "[runtime.options]: the runtime options cannot be read"},
		{message: &runcoptions.Options{BinaryName: "/tmp/x"}, refusal: "[runtime.options]: BinaryName=/tmp/x"},
		{message: &runcoptions.Options{NoPivotRoot: true}, refusal: "[runtime.options]: NoPivotRoot"},
		{message: &runcoptions.Options{CriuImagePath: "/c"}, refusal: "[checkpoint]"},
		{message: &runcoptions.CheckpointOptions{}, refusal: "[runtime.options]"},
	} {
		raw, err := typeurl.MarshalAnyToProto(c.message)
		require.NoError(t, err)
		got, violations := ParseOptions(raw)
		if c.refusal == "" {
			assert.Empty(t, violations)
			assert.Equal(t, c.want, got)
		} else {
			assert.Contains(t, (&policy.Verdict{Violations: violations}).Refusal(), c.refusal)
		}
	}
	for _, none := range []*anypb.Any{nil, {}} {
		_, violations := ParseOptions(none)
		assert.Empty(t, violations)
	}
}

func TestAPolicyThatIsAFIFOOrTooLargeIsAnErrorAtOnce(t *testing.T) {
	fifo := filepath.Join(t.TempDir(), "fifo")
	require.NoError(t, unix.Mkfifo(fifo, 0o600))
	for path, want := range map[string]string{fifo: "version is missing", "/dev/zero": "larger than the limit", t.TempDir(): "is a directory", "policy.toml": "not an absolute path"} {
		_, err := LoadPolicy(path, nil)
		assert.ErrorContains(t, err, want)
	}
	_, err := ReadSpec("/dev/zero")
	assert.ErrorIs(t, err, ErrSpecTooLarge)
}

// FuzzSpec holds that no spec makes admission panic, and that what is admitted
// is admitted again as the backend will read it.
func FuzzSpec(f *testing.F) {
	for _, name := range []string{"ctr-plain", "kubelet-volumes-app", "docker26-volume", "nerdctl-init", "kubelet-userns-pause", "ctr-privileged"} {
		data, err := os.ReadFile(specDir + name + ".json")
		require.NoError(f, err)
		f.Add(data, name)
	}
	f.Add([]byte(`{"process":{"args":["a"],"cwd":"/"},"root":{"path":"r"},"linux":{},"hooks":{"poststop":[{}]},"mounts":[{}]}`), "")
	policies := []Policy{testGate(f, testPolicy).Policy,
		testGate(f, testPolicy+"[profiles.sandboxed]\nmode = 'audit'\nbackends = ['runc']\ngpu = true\nlimits = { memory = '1Gi', cpus = 1, pids = 9 }").Policy}
	f.Fuzz(func(t *testing.T, data []byte, client string) {
		spec, err := ParseSpec(data)
		if err != nil {
			return
		}
		request := policy.Request{Namespace: []string{"default", "k8s.io", "moby"}[len(client)%3], Spec: spec, Logs: []string{client}}
		for _, p := range policies {
			d := p.Admit(&request)
			require.NotContains(t, d.Refusal(), "\n")
			if !d.Admitted() {
				continue
			}
			written, err := json.Marshal(d.Spec)
			require.NoError(t, err)
			again := request
			again.Spec, err = ParseSpec(written)
			require.NoError(t, err)
			require.Empty(t, p.Admit(&again).Violations)
			d.AdmitExec(&policy.ExecRequest{Process: spec.Process})
			d.AdmitUpdate(cmp.Or(spec.Linux.Resources, &specs.LinuxResources{}))
		}
	})
}

// BenchmarkAdmit times all that bulkhead adds to a Create and a Start: reading
// the policy and the spec, the checks, and pinning and unpinning each source.
func BenchmarkAdmit(b *testing.B) {
	if os.Getenv("BULKHEAD_BIN") == "" {
		b.Skip("it mounts, so make bench runs it in namespaces of its own")
	}
	b.Run("kubelet", func(b *testing.B) { benchmarkAdmit(b, 0, 0) })
	for _, n := range []int{10, 100, 1000} {
		b.Run(fmt.Sprint("mounts=", n), func(b *testing.B) { benchmarkAdmit(b, n, 0) })
	}
	for _, n := range []int{10, 100, 1000} {
		b.Run(fmt.Sprint("rules=", n), func(b *testing.B) { benchmarkAdmit(b, 0, n) })
	}
}

// benchmarkAdmit admits a kubelet's ordinary container, with further host paths and rules.
func benchmarkAdmit(b *testing.B, hostPaths, rules int) {
	dir := tempDir(b)
	bundle, policyFile := filepath.Join(dir, "bundle"), filepath.Join(dir, "policy.toml")
	runDir, err := os.MkdirTemp("/run", "bench")
	require.NoError(b, err)
	spec, err := ReadSpec(specDir + "kubelet-plain-app.json")
	require.NoError(b, err)
	for i := range hostPaths {
		spec.Mounts = append(spec.Mounts, specs.Mount{Type: "bind", Source: fmt.Sprint("/srv/", i), Destination: fmt.Sprint("/mnt/", i), Options: []string{"rbind"}})
	}
	for i, m := range spec.Mounts {
		if policy.IsBind(m) {
			spec.Mounts[i].Source = dir + m.Source
			require.NoError(b, os.MkdirAll(dir+m.Source, 0o755))
		}
	}
	// A process in namespaces of its own stands for the pause container.
	pause := exec.CommandContext(b.Context(), "sleep", "1000")
	pause.SysProcAttr = &unix.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS}
	require.NoError(b, pause.Start())
	b.Cleanup(func() { _ = pause.Wait() })
	for i, ns := range spec.Linux.Namespaces {
		if ns.Path != "" {
			spec.Linux.Namespaces[i].Path = fmt.Sprintf("/proc/%d/ns/%s", pause.Process.Pid, filepath.Base(ns.Path))
		}
	}
	pod := &state.Record{Namespace: "k8s.io", Pid: pause.Process.Pid, Pod: spec.Annotations["io.kubernetes.cri.sandbox-id"]}

	text := []byte(policy.DefaultText + "\n[backends.gvisor]\npath = '/bin/sh'\n")
	for i := range rules {
		text = fmt.Appendf(text, "[[rules]]\nmatch = { namespace = 'k8s.io', pod_namespace = 'team-%d-*' }\nprofile = 'sandboxed'\n", i)
	}
	config, err := json.Marshal(spec)
	require.NoError(b, errors.Join(err, os.MkdirAll(bundle+"/rootfs/bin", 0o755), os.WriteFile(bundle+"/rootfs/bin/sleep", []byte("\x7fELF"), 0o600),
		os.WriteFile(bundle+"/config.json", config, 0o600), os.WriteFile(policyFile, text, 0o600)))

	all := []backends.Backend{gvisor.New()}
	for b.Loop() {
		loaded, err := LoadPolicy(policyFile, nil)
		require.NoError(b, err)
		request := policy.Request{Namespace: "k8s.io", ID: filepath.Base(spec.Linux.CgroupsPath), Bundle: bundle}
		request.Spec, err = ReadSpec(bundle + "/config.json")
		require.NoError(b, err)
		ticket := (&Admitter{Policy: loaded, Backends: all}).Admit(context.Background(), request, pod)
		require.Empty(b, ticket.Violations)
		resolvConf, err := ticket.Prepare(runDir)
		require.NoError(b, err)
		resolvConf.Close()
		ticket.Close()
		require.NoError(b, mounts.Unpin(runDir))
	}
}
