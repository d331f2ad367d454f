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

// upstream is a resolver that the gateway asks.
type upstream struct {
	address netip.AddrPort
	// namespace is where a loopback address means that resolver. The rest are asked from the sandbox's own address.
	namespace string
	mark      uint32
}

// upstreams returns the resolvers in the order in which they are tried.
func (g *gateway) upstreams(secret uint32) (list []upstream) {
	servers := g.Resolvers
	if len(servers) == 0 || g.Watched == policy.EgressOpen {
		servers = g.defaultResolvers()
	}
	for _, a := range servers {
		u := upstream{address: netip.AddrPortFrom(a, dnsPort)}
		if a == network.DockerResolver {
			u.namespace, u.mark = network.SandboxNamespace, secret
		} else if a.IsLoopback() {
			u.namespace = network.NodeNamespace
		}
		list = append(list, u)
	}
	return list
}

func (g *gateway) defaultResolvers() (servers []netip.Addr) {
	if g.Docker {
		servers = append(servers, network.DockerResolver)
	}
	text, _ := os.ReadFile("/etc/resolv.conf")
	nodes := network.ParseResolvConf(string(text)).Servers
	if g.Enforced != policy.EgressOpen {
		return append(servers, nodes...)
	}
	// An open network is as the client set it up, and has no way to the node's loopback.
	for _, candidates := range [][]netip.Addr{g.Conf.Servers, g.Conf.Behind, nodes} {
		if outside := slices.DeleteFunc(slices.Clone(candidates), netip.Addr.IsLoopback); len(outside) > 0 {
			return append(servers, outside...)
		}
	}
	return servers
}

func (u upstream) exchange(query *dns.Msg) (*dns.Msg, error) {
	answer, err := u.exchangeOver("udp", query)
	if err == nil && answer.Truncated {
		return u.exchangeOver("tcp", query)
	}
	return answer, err
}

func (u upstream) exchangeOver(network string, query *dns.Msg) (*dns.Msg, error) {
	dialer := net.Dialer{Timeout: upstreamTimeout, Control: func(_, _ string, raw syscall.RawConn) (err error) {
		if u.mark != 0 {
			_ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, int(u.mark)) })
		}
		return err
	}}
	var conn net.Conn
	dial := func() (err error) {
		conn, err = dialer.Dial(network, u.address.String())
		return err
	}
	if u.namespace != "" {
		here := dial
		dial = func() error { return netns.Do(u.namespace, here) }
	}
	if err := dial(); err != nil {
		return nil, err
	}
	defer conn.Close()
	answer, _, err := (&dns.Client{Timeout: upstreamTimeout}).ExchangeWithConn(query, &dns.Conn{Conn: conn})
	return answer, err
}
