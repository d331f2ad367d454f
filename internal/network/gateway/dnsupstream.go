package gateway

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const upstreamTimeout = 3 * time.Second

// upstream is a DNS server that the gateway forwards queries to.
type upstream struct {
	address netip.AddrPort
	// namespace is set for a loopback address, and is the path of the network namespace in which the server listens.
	// Other servers are queried from the gateway's namespace, and so from the sandbox's address.
	namespace string
	// mark is the SO_MARK for the query's socket, or 0.
	mark uint32
}

// upstreams returns the servers in the order in which they are tried. resolverMark is from installSandboxRules.
func (g *gateway) upstreams(resolverMark uint32) []upstream {
	addresses := g.Resolvers
	if len(addresses) == 0 || g.Watched == policy.EgressOpen {
		addresses = g.defaultResolvers()
	}

	var servers []upstream
	for _, address := range addresses {
		server := upstream{address: netip.AddrPortFrom(address, dnsPort)}
		if address == network.DockerResolver {
			server.namespace = network.SandboxNamespace
			server.mark = resolverMark
		} else if address.IsLoopback() {
			server.namespace = network.HostNamespace
		}
		servers = append(servers, server)
	}
	return servers
}

// defaultResolvers returns the servers to use when network.resolvers does not apply.
func (g *gateway) defaultResolvers() []netip.Addr {
	var servers []netip.Addr
	if g.Docker {
		servers = append(servers, network.DockerResolver)
	}

	text, _ := os.ReadFile("/etc/resolv.conf") // A host without the file has no servers to add.
	hostServers := network.ParseResolvConf(string(text)).Servers
	if g.Enforced != policy.EgressOpen {
		return append(servers, hostServers...)
	}

	// An open network must behave as the client set it up. So the client's servers come first, and a server on the
	// host's loopback interface is not used, because the sandbox could not have reached it.
	for _, candidates := range [][]netip.Addr{g.Conf.Servers, g.Conf.Behind, hostServers} {
		reachable := slices.DeleteFunc(slices.Clone(candidates), netip.Addr.IsLoopback)
		if len(reachable) > 0 {
			return append(servers, reachable...)
		}
	}
	return servers
}

// exchange sends a query over UDP, and again over TCP if the answer was truncated.
func (u upstream) exchange(query *dns.Msg) (*dns.Msg, error) {
	answer, err := u.exchangeOver("udp", query)
	if err == nil && answer.Truncated {
		return u.exchangeOver("tcp", query)
	}
	return answer, err
}

func (u upstream) exchangeOver(protocol string, query *dns.Msg) (*dns.Msg, error) {
	conn, err := u.dial(protocol)
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	client := dns.Client{Timeout: upstreamTimeout}
	answer, _, err := client.ExchangeWithConn(query, &dns.Conn{Conn: conn})
	return answer, err
}

func (u upstream) dial(protocol string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: upstreamTimeout, Control: u.markSocket}
	if u.namespace == "" {
		return dialer.Dial(protocol, u.address.String())
	}

	var conn net.Conn
	err := netns.Do(u.namespace, func() (err error) {
		conn, err = dialer.Dial(protocol, u.address.String())
		return err
	})
	return conn, err
}

// markSocket is a net.Dialer's Control function.
func (u upstream) markSocket(_, _ string, socket syscall.RawConn) error {
	if u.mark == 0 {
		return nil
	}
	var markErr error
	err := socket.Control(func(fd uintptr) {
		markErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, int(u.mark))
	})
	if err != nil {
		return err
	}
	return markErr
}
