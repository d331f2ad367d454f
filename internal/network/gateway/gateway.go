// Package gateway implements bulkhead-gateway, the process that enforces one sandbox's egress mode.
//
// The process runs in a network namespace of its own. It moves the client's interfaces there, and gives the sandbox a
// veth in place of each:
//
//	sandbox's namespace         gateway's namespace
//	eth0 (veth) <------------>  bulkhead-in0 <- routing, nftables ->  eth0 (the client's) <--> network
//
// The kernel does the filtering, with nftables rules in the gateway's namespace (filter.go). The process itself:
//
//   - answers the sandbox's DNS queries (dns.go);
//   - adds the addresses that allowed names resolve to, for their TTL, to an nftables set (resolvednames.go);
//   - proxies TCP connections to those addresses, to check the TLS SNI or the HTTP Host (proxy.go, inspect.go);
//   - reads logged packets from NFLOG, and reports them to the shim for the audit log (nflog.go, reporter.go);
//   - moves the interfaces back when it is stopped (restore.go).
package gateway

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	ownNamespacePath = "/proc/self/ns/net"
	// expiryInterval is how often addresses whose TTL has run out are removed from the allow set.
	expiryInterval = 5 * time.Second
)

const (
	exitFailure = 1
	exitUsage   = 2
)

// Main runs the gateway until it gets SIGTERM or a part of it fails, and returns its exit status.
func Main() int {
	conn := network.Protocol.Connect()
	config, err := conn.ReadConfig()
	if _, ok := errors.AsType[*ipc.VersionError](err); ok {
		conn.Fail(err)
		return exitUsage
	}
	// In the host's network namespace, the gateway would change the host's own routes and rules.
	if err != nil || sameNamespace(ownNamespacePath, network.HostNamespace) {
		conn.Fail(ipc.ErrNoConfig)
		return exitUsage
	}

	if config.Restore != nil {
		err = restoreAfterCrash(config.Restore)
	} else {
		err = run(*config, conn.Report)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, network.Program+":", err)
		return exitFailure
	}
	return 0
}

// gateway is the state of the process.
type gateway struct {
	network.Config
	reporter *reporter
	// failed receives the first error from a part of the gateway that has stopped working.
	failed chan error

	// ownNamespace is the gateway's network namespace.
	ownNamespace *os.File
	// links has an entry for each interface that has been moved out of the sandbox's namespace.
	links []*linkPair
	// sandboxRules is the nftables table in the sandbox's namespace, or nil if there is none.
	sandboxRules *nftTable
	// restoring is set once the client's interfaces may reappear in the sandbox's namespace.
	restoring atomic.Bool

	// egress and names are nil in egress mode none.
	egress *egressPolicy
	names  *resolvedNames
}

// run serves one sandbox. send writes a report to the shim.
func run(config network.Config, send func(network.Report) error) error {
	// With more than one, each packet that the proxy relays would wake a second thread.
	runtime.GOMAXPROCS(1)
	// If the shim dies, writing a report raises SIGPIPE. The gateway must go on serving the sandbox.
	signal.Ignore(syscall.SIGPIPE)
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)

	g := &gateway{
		Config:   config,
		reporter: newReporter(send, config.Count),
		failed:   make(chan error, 1),
	}
	err := g.start()
	g.reportStart(err)
	if err == nil {
		select {
		case <-terminated:
		case err = <-g.failed:
		}
	}
	g.reporter.flush()

	// The interfaces are restored after a failure too.
	restoreErr := g.restoreInterfaces()
	return errors.Join(err, restoreErr)
}

// reportStart sends the first report, which the shim is waiting for.
func (g *gateway) reportStart(startErr error) {
	var first network.Report
	if startErr != nil {
		first.Error = startErr.Error()
	}
	if g.ReportMoved {
		first.Moved = g.movedInterfaces()
	}
	g.reporter.sendFirst(first)
}

// start sets the gateway up. The order fails closed: the sandbox has no interface until the rules are in place.
func (g *gateway) start() (err error) {
	// /proc/self/ns/net is the main thread's namespace, so it must be opened before any thread joins another one.
	g.ownNamespace, err = os.Open(ownNamespacePath)
	if err != nil {
		return err
	}

	hostPrefixes, err := listHostPrefixes()
	if err != nil {
		return fmt.Errorf("list the host's addresses: %w", err)
	}
	resolverMark, err := g.installSandboxRules()
	if err != nil {
		return fmt.Errorf("add rules to the sandbox's namespace, which needs nftables in the kernel: %w", err)
	}
	if err := g.moveInterfacesOut(); err != nil {
		return err
	}

	if g.Enforced != policy.EgressNone {
		g.egress = newEgressPolicy(g.Allow, append(hostPrefixes, g.sandboxPrefixes()...))
		if err := g.connectSandbox(resolverMark); err != nil {
			return err
		}
	}
	return g.watchLinks()
}

// connectSandbox installs the filter, gives the sandbox its veths, and starts the DNS server and the TCP proxy.
func (g *gateway) connectSandbox(resolverMark uint32) error {
	filter, err := g.installFilter()
	if err != nil {
		return fmt.Errorf("add the gateway's rules: %w", err)
	}
	g.names = newResolvedNames(g.egress, filter)
	g.supervise("expire addresses from the allow set", func() error { return g.names.expireEvery(expiryInterval) })

	// This must precede routing, so that no packet is logged while the NFLOG socket is being configured.
	if err := g.watchLoggedPackets(); err != nil {
		return err
	}
	if err := g.setUpRouting(); err != nil {
		return err
	}

	resolver := newResolver(g, g.upstreams(resolverMark))
	for _, address := range g.ownAddresses() {
		if err := resolver.listen(address); err != nil {
			return err
		}
		if err := g.listenProxy(address); err != nil {
			return err
		}
	}
	return nil
}

// supervise runs a part of the gateway in a goroutine, and stops the gateway if that part returns an error.
func (g *gateway) supervise(part string, serve func() error) {
	go func() {
		if err := serve(); err != nil {
			g.fail(part, err)
		}
	}()
}

// fail stops the gateway. Only the first failure is reported.
func (g *gateway) fail(part string, err error) {
	select {
	case g.failed <- fmt.Errorf("%s: %w", part, err):
	default:
	}
}

func sameNamespace(pathA, pathB string) bool {
	a, err := os.Stat(pathA)
	if err != nil {
		return false
	}
	b, err := os.Stat(pathB)
	return err == nil && os.SameFile(a, b)
}
