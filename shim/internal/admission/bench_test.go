package admission

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/gvisor"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// BenchmarkAdmit times all that admission adds to a Create and a Start: reading the policy and the spec, the checks,
// storing the plan, and pinning and unpinning each source.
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

// benchmarkAdmit admits an ordinary container of the kubelet's, with more host paths or more rules.
func benchmarkAdmit(b *testing.B, hostPaths, rules int) {
	spec := kubeletSpec(b, hostPaths)
	pause := startPause(b, spec)
	bundle := writeBundle(b, spec)
	policyFile := writePolicyWithRules(b, rules)

	containerDir, err := os.MkdirTemp("/run", "bench")
	require.NoError(b, err)
	all := []backends.Backend{gvisor.New()}
	store := state.NewStore(backends.DefaultDirs())

	for b.Loop() {
		loaded, err := LoadPolicy(policyFile, all)
		require.NoError(b, err)
		request := policy.Request{Namespace: "k8s.io", ID: filepath.Base(spec.Linux.CgroupsPath), Bundle: bundle}
		request.Spec, err = ReadSpec(filepath.Join(bundle, "config.json"))
		require.NoError(b, err)

		admitter := &Admitter{Policy: loaded, Backends: all, Store: store}
		result := admitter.Admit(b.Context(), request, pause)
		require.Empty(b, result.Violations)
		_, err = result.Plan()
		require.NoError(b, err)
		resolvConf, err := result.Prepare(containerDir)
		require.NoError(b, err)

		resolvConf.Close()
		result.Close()
		require.NoError(b, mounts.Unpin(containerDir))
	}
}

// kubeletSpec returns a captured spec with more bind mounts. The sources of all are moved to a temporary directory.
func kubeletSpec(b *testing.B, hostPaths int) *specs.Spec {
	spec, err := ReadSpec(specDir + "kubelet-plain-app.json")
	require.NoError(b, err)
	for i := range hostPaths {
		spec.Mounts = append(spec.Mounts, specs.Mount{
			Type:        "bind",
			Source:      fmt.Sprint("/srv/", i),
			Destination: fmt.Sprint("/mnt/", i),
			Options:     []string{"rbind"},
		})
	}

	dir := tempDir(b)
	for i, m := range spec.Mounts {
		if policy.IsBind(m) {
			spec.Mounts[i].Source = dir + m.Source
			require.NoError(b, os.MkdirAll(dir+m.Source, 0o755))
		}
	}
	return spec
}

// startPause starts a process that stands for the pause container, and points spec at its namespaces.
func startPause(b *testing.B, spec *specs.Spec) *state.Record {
	pause := exec.CommandContext(b.Context(), "sleep", "1000")
	pause.SysProcAttr = &unix.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS}
	require.NoError(b, pause.Start())
	b.Cleanup(func() { _ = pause.Wait() })

	for i, ns := range spec.Linux.Namespaces {
		if ns.Path != "" {
			spec.Linux.Namespaces[i].Path = mounts.NamespaceLink(pause.Process.Pid, filepath.Base(ns.Path))
		}
	}
	return &state.Record{Namespace: "k8s.io", Pid: pause.Process.Pid, Pod: spec.Annotations["io.kubernetes.cri.sandbox-id"]}
}

func writeBundle(b *testing.B, spec *specs.Spec) string {
	bundle := tempDir(b)
	config, err := json.Marshal(spec)
	require.NoError(b, err)
	require.NoError(b, os.WriteFile(filepath.Join(bundle, "config.json"), config, 0o600))
	require.NoError(b, os.MkdirAll(filepath.Join(bundle, "rootfs/bin"), 0o755))
	require.NoError(b, os.WriteFile(filepath.Join(bundle, "rootfs/bin/sleep"), []byte("\x7fELF"), 0o600))
	return bundle
}

// writePolicyWithRules writes the built-in policy, followed by rules that do not match.
func writePolicyWithRules(b *testing.B, rules int) string {
	const rule = "[[rules]]\nmatch = { namespace = 'k8s.io', pod_namespace = 'team-%d-*' }\nprofile = 'sandboxed'\n"
	text := []byte(policy.DefaultText + "\n[backends.gvisor]\npath = '/bin/sh'\n")
	for i := range rules {
		text = fmt.Appendf(text, rule, i)
	}
	path := filepath.Join(tempDir(b), "policy.toml")
	require.NoError(b, os.WriteFile(path, text, 0o600))
	return path
}
