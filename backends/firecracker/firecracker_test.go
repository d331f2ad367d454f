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

func TestAVMIsSizedFromItsContainerOrPod(t *testing.T) {
	const mib = 1 << 20
	spec := func(podMemory string, limit int64) *specs.Spec {
		return &specs.Spec{
			Annotations: map[string]string{"io.kubernetes.cri.sandbox-memory": podMemory},
			Linux: &specs.Linux{Resources: &specs.LinuxResources{
				Memory: &specs.LinuxMemory{Limit: &limit},
				CPU:    &specs.LinuxCPU{Quota: new(int64(50_000))},
			}},
		}
	}
	for want, s := range map[int64]*specs.Spec{
		defaultMemory: spec("-5", -1),
		256 * mib:     spec("", 256*mib),
		512 * mib:     spec("536870912", 0),
		// The profile's ceiling is the pause container's limit.
		64 * mib: spec("99999999999999999999", 64*mib),
	} {
		got := sizeFor(s, policy.Limits{Disk: 100 * mib})
		assert.Equal(t, machineSize{cpus: 1, workloadMemory: want, memory: got.memory, disk: 100 * mib}, got)
		assert.Greater(t, got.memory, want)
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
	m.size = sizeFor(&specs.Spec{Linux: &specs.Linux{}}, policy.Limits{})
	m.size.cpus = defaultCPUs // The host may have fewer.
	assertSends(m, "vmm-boot.json")

	m.restoredFrom = m.snapshot()
	assertSends(m, "vmm-restore.json")
}
