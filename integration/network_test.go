package integration

import (
	"fmt"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// netns is a network namespace whose eth0 leads to the test's own.
type netns struct {
	t    testing.TB
	path string
}

// newNetns makes a namespace before its container, as CNI does.
func newNetns(t testing.TB) netns { return addVeth(t, newNetnsFile(t)) }

// addVeth gives a namespace a veth. 198.51.100.1 is beyond its gateway.
func addVeth(t testing.TB, path string) netns {
	ns := netns{t, path}
	shell(t, `ip link add test0 mtu 1400 type veth peer name eth0 mtu 1400 netns `+path+`
		ip address add 192.0.2.1/24 dev test0
		ip address add 198.51.100.1/32 dev test0
		ip link set test0 up`)
	t.Cleanup(func() { runCommand(nil, "ip", "link", "delete", "test0") })
	ns.run("ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up; ip route add default via 192.0.2.1")
	return ns
}

func (ns netns) run(script string) string {
	return shell(ns.t, fmt.Sprintf("nsenter --net=%s sh -ec '%s'", ns.path, script))
}

func (ns netns) spec() oci.SpecOpts {
	return oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: ns.path})
}

func TestTheNetworkIsAsTheClientSetItUp(t *testing.T) {
	probe := fmt.Sprintf("wget -qO- http://gateway.test:%d/; echo; ip link show eth0 | grep -o 'mtu [0-9]*'",
		serveText(t, "reached"))
	hosts := bind(writeFile(t, t.TempDir()+"/hosts", "198.51.100.1 gateway.test\n"), "/etc/hosts")
	want := result{stdout: "reached\nmtu 1400\n"}
	t.Run("before Create", func(t *testing.T) {
		onEachBackend(t, "", func(t *testing.T, h *host) {
			assert.Equal(t, want, h.run(probe, hosts, newNetns(t).spec()))
		})
	})
	t.Run("before Start", func(t *testing.T) {
		onEachBackend(t, "", func(t *testing.T, h *host) {
			c := h.newContainer(newID(), probe, hosts)
			require.NoError(t, c.create(nil))
			addVeth(t, fmt.Sprintf("/proc/%d/ns/net", c.Pid()))
			require.NoError(t, c.Start(h.ctx))
			assert.Equal(t, want, c.finish())
		})
	})
}
