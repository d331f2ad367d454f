package firecracker

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

func TestASharesRestrictionsAreSetOnTheHost(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root may clone a mount")
	}
	top := t.TempDir()
	require.NoError(t, os.Mkdir(top+"/share", 0o755))
	require.NoError(t, os.WriteFile(top+"/canary", nil, 0o644))
	require.NoError(t, unix.Mknod(top+"/share/null", unix.S_IFCHR|0o666, int(unix.Mkdev(1, 3))))

	var s shares
	for _, readOnly := range []bool{true, false} {
		share, err := s.add(top+"/share", readOnly)
		require.NoError(t, err)
		tree := s.trees[share.Index]
		defer tree.Close()
		root := int(tree.Fd())

		assert.Equal(t, readOnly, errors.Is(unix.Mkdirat(root, "new", 0o755), unix.EROFS))
		_, err = unix.Openat(root, "null", unix.O_RDONLY, 0)
		require.ErrorIs(t, err, unix.EACCES)
		_, err = unix.Openat(root, "../canary", unix.O_RDONLY, 0)
		require.ErrorIs(t, err, unix.ENOENT)
	}
}

func sizedSpec(own specs.LinuxResources, pod map[string]string) *specs.Spec {
	spec := &specs.Spec{Annotations: map[string]string{}, Linux: &specs.Linux{Resources: &own}}
	for name, value := range pod {
		spec.Annotations["io.kubernetes.cri.sandbox-"+name] = value
	}
	return spec
}

func TestAVMHasMemoryForEveryContainer(t *testing.T) {
	const mib = 1 << 20
	for name, c := range map[string]struct {
		own        int64
		sum        string
		podLimited bool
		want       int64
	}{
		"no limit":                           {own: -1, sum: "-5", want: defaultMemory},
		"a lone container":                   {own: 256 * mib, want: 256 * mib},
		"a lone container in a slice":        {podLimited: true, want: defaultMemory},
		"a pod of limited containers":        {sum: "536870912", podLimited: true, want: 512 * mib},
		"an unlimited app beside a sidecar":  {sum: "67108864", want: defaultMemory + 64*mib},
		"the same under a profile's ceiling": {own: 4096 * mib, sum: "67108864", want: 4096 * mib},
		"a pod below the ceiling":            {own: 4096 * mib, sum: "67108864", podLimited: true, want: 64 * mib},
		"a forged sum":                       {own: 64 * mib, sum: "99999999999999999999", podLimited: true, want: 64 * mib},
	} {
		own := specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &c.own}}
		spec := sizedSpec(own, map[string]string{"memory": c.sum})
		got := sizeFor(spec, policy.Limits{Disk: 100 * mib}, cgroup.Limited{Memory: c.podLimited})
		assert.Equal(t, c.want, got.workloadMemory, name)
		assert.Greater(t, got.memory, c.want, name)
		assert.EqualValues(t, 100*mib, got.disk, name)
	}
}

func TestAVMHasCPUsForEveryContainer(t *testing.T) {
	for name, c := range map[string]struct {
		own         int64
		sum, shares string
		podLimited  bool
		want        int64
	}{
		"no limit":                          {own: -1, shares: "2", want: defaultCPUs},
		"a lone container":                  {own: 250_000, want: 3},
		"a pod of limited containers":       {sum: "50000", shares: "512", podLimited: true, want: 1},
		"an unlimited app beside a sidecar": {sum: "10000", shares: "102", want: defaultCPUs + 1},
		"an app that requests eight":        {sum: "10000", shares: "8294", want: 9},
		"a profile's ceiling":               {own: 100_000, sum: "800000", shares: "8192", want: 1},
	} {
		own := specs.LinuxResources{CPU: &specs.LinuxCPU{Quota: &c.own}}
		spec := sizedSpec(own, map[string]string{"cpu-quota": c.sum, "cpu-period": "100000", "cpu-shares": c.shares})
		assert.Equal(t, c.want, cpusFor(spec, c.podLimited), name)
	}
}

func TestTheConsoleIsBoundedAndEndsWithAPanicsCause(t *testing.T) {
	var c console
	for range 1000 {
		_, _ = c.Write([]byte(strings.Repeat("flood\x1b", 1000)))
	}
	_, _ = c.Write([]byte("\r\nagent: no disk\r\nKernel panic - not syncing\r\nRIP: 0033\r\n"))
	assert.LessOrEqual(t, len(c.tail), 8192)
	assert.Regexp(t, `^[ -~]+ agent: no disk Kernel panic - not syncing$`, c.String())
}

func TestOnlyAPodsContainerJoinsNamespacesInTheGuest(t *testing.T) {
	requested := []specs.LinuxNamespace{
		{Type: specs.MountNamespace, Path: "/pinned/mnt"},
		{Type: specs.NetworkNamespace, Path: "/pinned/net"},
		{Type: specs.IPCNamespace, Path: "/pinned/ipc"},
		{Type: specs.CgroupNamespace, Path: "/pinned/cgroup"},
	}
	want := []specs.LinuxNamespace{
		{Type: specs.MountNamespace},
		{Type: specs.PIDNamespace},
		{Type: specs.IPCNamespace},
		{Type: specs.UTSNamespace},
		{Type: specs.CgroupNamespace},
	}
	assert.Equal(t, want, guestNamespaces(requested, false))

	want[2].Path = "/pinned/ipc"
	assert.Equal(t, want, guestNamespaces(requested, true))
}

// The kernel's arguments and the VM's size are part of a snapshot's key, so this also keeps stored snapshots usable.
func TestTheBootConfigIsThatOfTheStoredSamples(t *testing.T) {
	assertSends := func(m *machine, name string) {
		sample, err := os.ReadFile("internal/protocol/testdata/current/" + name)
		require.NoError(t, err)
		message, err := protocol.VMMBoot.EncodeConfig(m.bootConfig())
		require.NoError(t, err)
		assert.Equal(t, string(sample), string(message))
	}
	m := &machine{snapshotDir: "/cache/key", taps: []string{tapName(0)}}
	m.size = sizeFor(&specs.Spec{Linux: &specs.Linux{}}, policy.Limits{}, cgroup.Limited{})
	m.size.cpus = defaultCPUs // The host may have fewer.
	assertSends(m, "vmm-boot.json")

	m.restoredFrom = m.snapshot()
	assertSends(m, "vmm-restore.json")
}
