package proxy

import (
	"net/netip"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/packet"
)

// Name is the name of the process, and the argument that makes the gateway's program run as the proxy.
const Name = "bulkhead-proxy"

// Protocol is how the gateway talks to its proxy. Both run the same file, so these messages may change freely.
var Protocol = ipc.Protocol[Config, network.Report]{Program: Name, Version: 1, Transport: ipc.Stdio}

// The proxy inherits these descriptors.
const (
	// callsFD is the socket that carries each Request.
	callsFD = 3
	// injectorFD is from packet.OpenSocket.
	injectorFD = 4
	// secretsFD is the socket that carries each SecretRequest.
	secretsFD = 5
	// FirstResolverFD is the first of the sockets that Resolver.Socket refers to.
	FirstResolverFD = 6
)

// The ports that the proxy listens on, at the gateway's own addresses.
const (
	DNSPort = 53
	// RedirectedDNSPort receives, through DNAT, the queries that were addressed to another server.
	RedirectedDNSPort = 54
	// RelayPort receives, through DNAT, the connections whose SYN had the verdict packet.Relay.
	RelayPort = 55
)

// Config is the proxy's configuration.
type Config struct {
	Settings
	// Listen has the gateway's own addresses.
	Listen []netip.Addr
	// Sandbox has the sandbox's addresses, each with the prefix length of its subnet.
	Sandbox []netip.Prefix
	// Search has the search domains in the sandbox's resolv.conf.
	Search []string
	// ResolverSockets is the number of descriptors from FirstResolverFD on.
	ResolverSockets int

	// These are as in network.Config.
	Count, ReportNames bool
	MemoryLimit        int64
}

// Settings are what can change while the sandbox runs.
type Settings struct {
	Rules egress.Rules
	Scope egress.Scope
	// Resolvers are tried in order.
	Resolvers []Resolver
	// ProxyAddresses has the addresses of network.proxy, unless they must be looked up in DNS.
	ProxyAddresses []netip.Addr
}

// Resolver is a DNS server that the proxy forwards queries to.
type Resolver struct {
	Address netip.AddrPort

	// Relay is set for a server that only another network namespace can reach, such as one on the host's loopback
	// address. The gateway listens there, and passes TCP connections on to the server.
	Relay netip.AddrPort `json:",omitzero"`
	// Socket, if not 0, is the descriptor of a UDP socket in that namespace, which is connected to the server.
	Socket int `json:",omitempty"`
	// Shared is whether the server runs in the same network stack as the workload, as Docker's does on runc.
	Shared bool `json:",omitempty"`
}

// Request is a call from the gateway. It has one field set.
type Request struct {
	// Update replaces the settings, and ends the relayed connections that they do not allow.
	Update *Settings `json:",omitempty"`
	// Review asks which of the flows that the kernel forwards are still allowed.
	Review []packet.Flow `json:",omitempty"`
	// Check is as in network.Request.
	Check *egress.Target `json:",omitempty"`
}

// Response answers a Request.
type Response struct {
	network.Response
	// Allowed answers Review, with an element for each of its own.
	Allowed []bool `json:",omitempty"`
}

// SecretRequest is a call from the proxy, which can open no file. The response is what the secret's file has now.
type SecretRequest struct {
	// Name is the secret's. The gateway finds the file in its own copy of the rules.
	Name string
}
