// Package gateway implements bulkhead-gateway, the process that enforces one sandbox's egress mode.
//
// The process runs in a network namespace of its own. It moves the client's interfaces there, and gives the sandbox a
// veth in place of each:
//
//	sandbox's namespace         gateway's namespace
//	eth0 (veth) <------------>  bulkhead-in0 <- routing, nftables ->  eth0 (the client's) <--> network
//
// The gateway runs as root, and never parses the sandbox's traffic. It sets up the interfaces and the nftables rules
// (filter.go), and starts an unprivileged child that does the parsing (package proxy). While the sandbox runs, it:
//
//   - applies the shim's changes to the rules (update.go), and ends the flows that they revoke (revoke.go);
//   - reads the files of secrets for the proxy (secrets.go);
//   - passes the proxy's reports on to the shim (reports.go);
//   - removes interfaces that are added to the sandbox (linkwatch.go);
//   - moves the client's interfaces back when it is stopped (restore.go).
package gateway

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/packet"
	"github.com/bulkhead-runtime/bulkhead/internal/network/proxy"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const ownNamespacePath = "/proc/self/ns/net"

const (
	exitFailure = 1
	exitUsage   = 2
)

// Main runs the gateway until it gets SIGTERM or a part of it fails, and returns its exit status.
func Main() int {
	if slices.Equal(os.Args[1:], []string{proxy.Name}) {
		return proxy.Main()
	}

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
	// Config has the rules that the sandbox started with. rules has those in force.
	network.Config
	reports *reports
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

	// The fields in this group are nil if the sandbox started in egress mode none.
	filter    *filter
	proxy     *proxyProcess
	resolvers *resolverAccess
	// injector is a packet socket, for the probes of revoked connections.
	injector *os.File

	// secrets has those of rules. It is read without mu, so that a request does not wait for a change of the rules.
	secrets atomic.Pointer[[]policy.Secret]

	// mu is held while the rules are changed, and guards the fields below.
	mu    sync.Mutex
	rules egress.Rules
	// expiry fires when the next timed grant ends.
	expiry *time.Timer
}

// run serves one sandbox. send writes a report to the shim.
func run(config network.Config, send func(network.Report) error) error {
	// The gateway is idle for most of its life, and each processor costs memory.
	runtime.GOMAXPROCS(1)
	// If the shim dies, writing a report raises SIGPIPE. The gateway must go on serving the sandbox.
	signal.Ignore(syscall.SIGPIPE)
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)

	g := &gateway{
		Config:  config,
		reports: newReports(send),
		failed:  make(chan error, 1),
	}
	err := g.start()
	g.reportStart(err)
	if err == nil {
		g.serveShim()
		select {
		case <-terminated:
		case err = <-g.failed:
		}
	}
	g.proxy.stop()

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
	if g.Calls && g.proxy != nil && startErr == nil {
		first.Proxy = g.proxy.identity
		first.Nameserver = g.nameserver()
	}
	g.reports.sendFirst(first)
}

// start sets the gateway up. The order fails closed: the sandbox has no interface until the rules are in place.
func (g *gateway) start() (err error) {
	// /proc/self/ns/net is the main thread's namespace, so it must be opened before any thread joins another one.
	g.ownNamespace, err = os.Open(ownNamespacePath)
	if err != nil {
		return err
	}
	// The proxy must inherit neither the namespaces nor the shim's socket.
	for fd := syscall.Stderr + 1; fd <= network.CallsFD; fd++ {
		syscall.CloseOnExec(fd)
	}

	resolverMark, err := g.installSandboxRules()
	if err != nil {
		return fmt.Errorf("add rules to the sandbox's namespace, which needs nftables in the kernel: %w", err)
	}
	if err := g.moveInterfacesOut(); err != nil {
		return err
	}

	if g.Enforced != policy.EgressNone {
		if err := g.connectSandbox(resolverMark); err != nil {
			return err
		}
	}
	return g.watchLinks()
}

// connectSandbox installs the filter, gives the sandbox its veths, and starts the proxy.
func (g *gateway) connectSandbox(resolverMark uint32) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.rules = g.Rules().At(time.Now())

	g.injector, err = packet.OpenSocket()
	if err != nil {
		return err
	}
	g.resolvers = newResolverAccess(g, resolverMark)
	defer g.resolvers.closeSockets()
	// The proxy's program loads while the network is set up. It does nothing until it is configured.
	if err := g.startProxy(); err != nil {
		return err
	}

	g.filter, err = g.installFilter()
	if err != nil {
		return fmt.Errorf("add the gateway's rules: %w", err)
	}
	if err := g.setUpRouting(); err != nil {
		return err
	}

	settings, err := g.enforce()
	if err != nil {
		return err
	}
	return g.configureProxy(settings)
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
