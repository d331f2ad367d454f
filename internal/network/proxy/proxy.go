// Package proxy implements bulkhead-proxy, the unprivileged child of the gateway that reads what a sandbox sends.
//
// It runs in the gateway's network namespace, in a jail (jail.go), and:
//
//   - answers the sandbox's DNS queries (dns.go), and remembers which names led to which addresses (names.go);
//   - decides each new flow that the gateway's nftables rules do not accept by themselves (flows.go);
//   - relays the TCP connections whose names must be checked, or that go through network.proxy (relay.go);
//   - hands those to the hosts of secrets and HTTP rules to package intercept (screen.go, intercepted.go);
//   - reports attempts for the audit log (attempts.go, reporter.go).
//
// To relay a connection, the proxy keeps its SYN until it has connected to the server itself. So the workload's connect
// fails when the server's does, and a client falls back to its next address as it would without bulkhead.
package proxy

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/intercept"
	"github.com/bulkhead-runtime/bulkhead/internal/network/packet"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Main runs the proxy, and returns its exit status. That is 0 only after SIGTERM.
func Main() int {
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)

	conn := Protocol.Connect()
	config, err := conn.ReadConfig()
	if err != nil {
		conn.Fail(err)
		return 1
	}

	p := newProxy(*config, conn.Report)
	if err := p.start(); err != nil {
		conn.Fail(err)
		return 1
	}

	select {
	case <-terminated:
	case err = <-p.failed:
	}
	p.exchanges.flush()
	p.reporter.flush()
	if err != nil {
		fmt.Fprintln(os.Stderr, Name+":", err)
		return 1
	}
	return 0
}

// proxy is the state of the process.
type proxy struct {
	config   Config
	reporter *reporter
	names    *nameTable
	resolver *resolver
	relay    *relay
	// interceptor is nil if the sandbox has no CA.
	interceptor *intercept.Interceptor
	exchanges   *exchangeReporter
	// injector is the socket that verdicts are sent on.
	injector io.Writer
	// failed receives the first error from a part of the proxy that has stopped working.
	failed chan error

	current atomic.Pointer[settings]
	// deciding is held from when a flow is judged until its verdict has been acted on, and during an update. So once an
	// update has returned, no flow can still start under the earlier settings.
	deciding sync.Mutex
	// passed has the name that each flow that the kernel forwards was opened by. deciding guards it.
	passed *simplelru.LRU[packet.Flow, string]
}

// settings are Settings, prepared for use. They do not change.
type settings struct {
	*egress.Judge
	resolvers      []Resolver
	proxyAddresses []netip.Addr
}

func newProxy(config Config, send func(network.Report) error) *proxy {
	recordsEverything := config.Rules.Watched != config.Rules.Enforced
	p := &proxy{
		config:   config,
		reporter: newReporter(send, config.Count, recordsEverything),
		names:    newNameTable(),
		failed:   make(chan error, 1),
	}
	p.passed, _ = simplelru.NewLRU[packet.Flow, string](maxPassedFlows, nil) // Only a size below 1 fails.
	p.resolver = newResolver(p)
	p.relay = newRelay(p)
	p.apply(config.Settings)
	return p
}

func (p *proxy) apply(s Settings) {
	p.current.Store(&settings{
		Judge:          egress.NewJudge(s.Rules, s.Scope),
		resolvers:      s.Resolvers,
		proxyAddresses: s.ProxyAddresses,
	})
}

// start does the steps that need root, enters the jail, and only then reads from its sockets.
func (p *proxy) start() error {
	// Nothing may be decided or reported until the first report has been sent.
	p.deciding.Lock()
	defer p.deciding.Unlock()

	if err := p.relay.prepare(); err != nil {
		return err
	}
	servers, err := p.listen()
	if err != nil {
		return err
	}
	if err := p.prepareInterceptor(); err != nil {
		return err
	}
	if err := enterJail(FirstResolverFD + p.config.ResolverSockets); err != nil {
		return err
	}

	if err := p.reporter.send(network.Report{}); err != nil {
		return err
	}
	for _, serve := range servers {
		go func() { p.fail(serve()) }()
	}
	return nil
}

// listen opens the proxy's sockets, and returns the functions that serve them. Those return only when they fail.
func (p *proxy) listen() ([]func() error, error) {
	// A blocking read would need a thread of its own. The packet socket is only written to.
	for fd := callsFD; fd < FirstResolverFD+p.config.ResolverSockets; fd++ {
		if err := syscall.SetNonblock(fd, fd != injectorFD); err != nil {
			return nil, err
		}
	}
	p.injector = os.NewFile(injectorFD, "packet socket")
	calls := os.NewFile(callsFD, "gateway")
	servers := []func() error{
		func() error { return fmt.Errorf("read the gateway's calls: %w", ipc.Serve(calls, p.handleCall)) },
	}

	for i := range p.config.ResolverSockets {
		servers = append(servers, p.resolver.addSocket(FirstResolverFD+i).readAnswers)
	}
	for _, address := range p.config.Listen {
		dnsServers, err := p.resolver.listen(address)
		if err != nil {
			return nil, err
		}
		relayServer, err := p.relay.listen(address)
		if err != nil {
			return nil, err
		}
		servers = append(append(servers, relayServer), dnsServers...)
	}

	if p.config.Rules.Watched == policy.EgressOpen {
		return servers, nil // The rules accept every flow.
	}
	return servers, p.watchNewFlows()
}

func (p *proxy) handleCall(request Request) (Response, error) {
	var response Response
	switch {
	case request.Update != nil:
		ended, err := p.update(*request.Update)
		response.Ended = ended
		return response, err
	case request.Review != nil:
		response.Allowed = p.review(request.Review)
	case request.Check != nil:
		response.Verdict = p.check(*request.Check)
	default:
		return response, errors.New("the request is empty")
	}
	return response, nil
}

// update replaces the settings, and returns the number of connections and requests that this has ended.
//
// No request passes with the egress rules of one update and the HTTP rules of another. A connection to a host that is no longer
// allowed ends before that host's rules go, and a newly allowed host cannot be claimed until relay.mu is released.
func (p *proxy) update(s Settings) (ended int, err error) {
	p.deciding.Lock()
	defer p.deciding.Unlock()
	p.relay.mu.Lock()
	defer p.relay.mu.Unlock()

	p.apply(s)
	p.resolver.cache.clear()
	p.reporter.forget()
	connections := p.relay.endDisallowedLocked()
	requests, err := p.updateInterceptor(s.Rules)
	return connections + requests, err
}

// fail stops the proxy. Only the first failure is reported.
func (p *proxy) fail(err error) {
	select {
	case p.failed <- err:
	default:
	}
}
