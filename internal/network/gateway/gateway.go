// Package gateway is the process that stands between one sandbox and its network.
//
// The kernel does the filtering, by nftables rules in the process's own network
// namespace. The process answers the sandbox's DNS, opens the addresses that
// allowed names resolve to, and relays the TCP connections to those so that it
// can check the name in them.
package gateway

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Main runs the gateway until it is told to stop, and returns its exit status.
func Main() int {
	var orders network.Config
	if err := json.NewDecoder(os.Stdin).Decode(&orders); err != nil || sameNamespace("/proc/self/ns/net", network.NodeNamespace) {
		fmt.Fprintln(os.Stderr, network.Program+": the shim runs this program")
		return 2
	}
	if orders.GiveBack != nil {
		return exitStatus(giveBackForAnother(orders.GiveBack))
	}
	// With more, each packet that is relayed would wake a second thread.
	runtime.GOMAXPROCS(1)
	// The rules hold for as long as the sandbox runs, whatever becomes of the shim.
	signal.Ignore(syscall.SIGPIPE)
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)

	g := &gateway{Config: orders, log: newJournal(os.Stdout), failed: make(chan error, 1)}
	g.log.counts = orders.Count
	err := g.start()
	if g.log.ready(g.taken(), err); err == nil {
		select {
		case <-stop:
		case err = <-g.failed:
		}
	}
	g.log.flush()
	return exitStatus(errors.Join(err, g.giveBack()))
}

func exitStatus(err error) int {
	if err != nil {
		fmt.Fprintln(os.Stderr, network.Program+":", err)
		return 1
	}
	return 0
}

type gateway struct {
	network.Config
	splices []*splice
	// fence is the rules in the sandbox's namespace, or nil.
	fence *ruleset
	// leaving is set once the interfaces are on their way back.
	leaving atomic.Bool
	rules   *rules
	names   *names
	log     *journal
	// failed gets the error of a part that has stopped working.
	failed chan error
}

// run keeps one part of the gateway going. The gateway ends if the part does.
func (g *gateway) run(part string, serve func() error) {
	go func() {
		if err := serve(); err != nil {
			select {
			case g.failed <- fmt.Errorf("%s: %w", part, err):
			default:
			}
		}
	}()
}

// start leaves the sandbox without a network until the rules are in place.
func (g *gateway) start() error {
	node, err := surveyNode()
	if err != nil {
		return fmt.Errorf("list the node's addresses: %w", err)
	}
	secret, err := g.fenceSandbox()
	if err != nil {
		return fmt.Errorf("add rules to the sandbox's namespace, which needs nftables in the kernel: %w", err)
	}
	if err := g.takeInterfaces(); err != nil {
		return err
	}
	if g.Enforced == policy.EgressNone {
		return g.watchInterfaces()
	}
	g.rules = newRules(g.Allow, append(node, g.subnets()...))
	filter, err := g.installFilter()
	if err != nil {
		return fmt.Errorf("add the gateway's rules: %w", err)
	}
	g.names = newNames(g.rules, filter)
	g.run("close expired addresses", func() error { return g.names.expire(time.Tick(5 * time.Second)) })
	if err := g.route(); err != nil {
		return err
	}
	resolver := newResolver(g, g.upstreams(secret))
	for _, address := range g.ownAddresses() {
		if err := errors.Join(resolver.listen(address), g.relayOn(address)); err != nil {
			return err
		}
	}
	return errors.Join(g.watchFilter(), g.watchInterfaces())
}

func sameNamespace(a, b string) bool {
	first, err := os.Stat(a)
	second, otherErr := os.Stat(b)
	return err == nil && otherErr == nil && os.SameFile(first, second)
}
