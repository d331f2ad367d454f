package integration

import (
	"fmt"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// network is a network namespace whose eth0 leads to the test's own.
type network struct {
	t    testing.TB
	path string
}

func shell(t testing.TB, script string) string {
	got := command(nil, "sh", "-ec", script)
	require.Zero(t, got.code, "%s: %s", script, got.stderr)
	return got.stdout
}

// makeNetwork makes a namespace before its container, as CNI does.
func makeNetwork(t *testing.T) network { return plugIn(t, newNamespace(t)) }

// plugIn gives a namespace an interface. 198.51.100.1 is beyond its gateway.
func plugIn(t *testing.T, path string) network {
	n := network{t, path}
	shell(t, `ip link add test0 mtu 1400 type veth peer name eth0 mtu 1400 netns `+path+`
		ip address add 192.0.2.1/24 dev test0
		ip address add 198.51.100.1/32 dev test0
		ip link set test0 up`)
	t.Cleanup(func() { command(nil, "ip", "link", "delete", "test0") })
	n.run("ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up; ip route add default via 192.0.2.1")
	return n
}

func (n network) run(script string) string {
	return shell(n.t, fmt.Sprintf("nsenter --net=%s sh -ec '%s'", n.path, script))
}

func (n network) spec() oci.SpecOpts {
	return oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: n.path})
}

func TestTheNetworkIsAsTheClientSetItUp(t *testing.T) {
	probe := fmt.Sprintf("wget -qO- http://gateway.test:%d/; echo; ip link show eth0 | grep -o 'mtu [0-9]*'", serveText(t, "reached"))
	hosts := bind(write(t, t.TempDir()+"/hosts", "198.51.100.1 gateway.test\n"), "/etc/hosts")
	want := result{stdout: "reached\nmtu 1400\n"}
	t.Run("before Create", func(t *testing.T) {
		onEachBackend(t, "", func(t *testing.T, n *node) {
			assert.Equal(t, want, n.run(probe, hosts, makeNetwork(t).spec()))
		})
	})
	t.Run("before Start", func(t *testing.T) {
		onEachBackend(t, "", func(t *testing.T, n *node) {
			b := n.define(newID(), probe, hosts)
			require.NoError(t, b.create(nil))
			plugIn(t, fmt.Sprintf("/proc/%d/ns/net", b.Pid()))
			require.NoError(t, b.Start(n.ctx))
			assert.Equal(t, want, b.finish())
		})
	})
}
