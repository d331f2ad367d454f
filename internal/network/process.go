package network

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/containerd/log"
	"github.com/vishvananda/netlink"
	"gvisor.dev/gvisor/pkg/cleanup"

	"github.com/bulkhead-runtime/bulkhead/internal/helper"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
)

// stopTimeout is how long a gateway has to restore the client's interfaces before it is killed.
const stopTimeout = 10 * time.Second

// Gateway is a running gateway process.
type Gateway struct {
	process *helper.Process[Config, Report]

	// The shim keeps the sandbox's and the gateway's network namespaces open. The kernel destroys a namespace's veths
	// with it, and the client needs its interfaces back even if the gateway is killed.
	sandboxNamespace, gatewayNamespace *os.File
	// moved is from the first report. It is nil if the gateway is of the first release, as after a rollback.
	moved *MovedInterfaces

	// done is closed when the process has exited and all of its reports have been delivered.
	done chan struct{}
	// needsRestore is whether the process exited without restoring the sandbox's namespace. It is set before done
	// is closed.
	needsRestore bool
}

// Start puts a gateway between the network namespace of pid and the network, and returns once its rules are in force.
//
// It calls record before the gateway changes anything, so that clean-up can find the process after a crash. From then
// on, one goroutine calls report for each attempt that belongs in the audit log, and blocked with the counts that
// Config.Count asks for. If Start fails after record has succeeded, the caller must still call Stop.
func Start(
	ctx context.Context, config *Config, pid int, record func(proc.Identity) error, report func(Attempt), blocked func(int),
) (*Gateway, error) {
	sandboxNamespace, err := os.Open(netns.Of(pid))
	if err != nil {
		return nil, fmt.Errorf("open the sandbox's network namespace: %w", err)
	}
	g := &Gateway{sandboxNamespace: sandboxNamespace, done: make(chan struct{})}

	if err := g.start(ctx, *config, record); err != nil {
		g.closeNamespaces()
		return nil, fmt.Errorf("set up egress %s: %w", config.Enforced, err)
	}

	reportsDone := make(chan struct{})
	go func() {
		defer close(reportsDone)
		g.deliverReports(report, blocked)
	}()
	go func() {
		defer close(g.done)
		g.awaitExit(ctx)
		<-reportsDone
	}()
	return g, nil
}

// start starts the process in a new network namespace, configures it, and waits for its first report.
func (g *Gateway) start(ctx context.Context, config Config, record func(proc.Identity) error) error {
	hostNamespace, err := openHostNamespace()
	if err != nil {
		return err
	}
	defer hostNamespace.Close()

	g.process, err = helper.Start(Protocol, helper.Spec{
		Stderr:     os.Stderr,
		Files:      g.inheritedFiles(hostNamespace),
		Namespaces: syscall.CLONE_NEWNET,
		Record:     record,
	})
	if err != nil {
		return err
	}
	undo := cleanup.Make(g.process.Close)
	defer undo.Clean()

	g.gatewayNamespace, err = os.Open(netns.Of(g.process.Pid()))
	if err != nil {
		return err
	}

	config.ReportMoved = true
	if err := g.process.Configure(ctx, &config); err != nil {
		return err
	}
	first, err := g.process.Receive(ctx)
	if err != nil {
		return err
	}
	g.moved = first.Moved

	undo.Release()
	return nil
}

// deliverReports returns when the gateway closes its stdout.
func (g *Gateway) deliverReports(report func(Attempt), blocked func(int)) {
	defer g.process.Close()
	for message := range g.process.Reports() {
		if message.Attempt != nil {
			report(*message.Attempt)
		} else if message.Blocked > 0 {
			blocked(message.Blocked)
		}
	}
}

// awaitExit waits for the process to exit, and then cuts off the sandbox's network if the gateway left it connected.
func (g *Gateway) awaitExit(ctx context.Context) {
	exit := g.process.Wait()
	if g.moved == nil {
		// The first release's gateway cannot restore for another process. Its links go when its namespace does.
		_ = g.gatewayNamespace.Close()
		return
	}

	found, err := g.setLeftoverLinksDown()
	if err != nil {
		log.G(ctx).WithError(err).Warn("could not take down the interfaces of a gateway that has ended")
	}
	g.needsRestore = found || exit.Status != 0
}

// setLeftoverLinksDown takes down the client's interfaces that are still in the gateway's namespace, because the
// kernel would go on routing through them. It continues after an error, and reports whether there were any.
func (g *Gateway) setLeftoverLinksDown() (found bool, err error) {
	err = netns.Do(pathOf(g.gatewayNamespace), func() error {
		var errs []error
		for _, moved := range g.moved.Interfaces {
			link, err := netlink.LinkByName(moved.Name)
			if err != nil {
				continue
			}
			found = true
			errs = append(errs, netlink.LinkSetDown(link))
		}
		return errors.Join(errs...)
	})
	return found, err
}

// Wait returns once the gateway has exited and all of its reports have been delivered.
func (g *Gateway) Wait() {
	<-g.done
}

// Close waits for a gateway that has been stopped, and releases its resources. If the gateway did not restore the
// sandbox's namespace, as when it was killed, Close runs the program again to do that.
func (g *Gateway) Close(ctx context.Context) error {
	g.Wait()
	defer g.closeNamespaces()
	if !g.needsRestore {
		return nil
	}

	hostNamespace, err := openHostNamespace()
	if err != nil {
		return err
	}
	defer hostNamespace.Close()

	spec := helper.Spec{Files: g.inheritedFiles(hostNamespace), NetNS: pathOf(g.gatewayNamespace)}
	return helper.Run(ctx, Protocol, spec, &Config{Restore: g.moved})
}

// Stop asks a gateway to exit, and kills it if it has not within stopTimeout. The gateway restores the client's
// interfaces if no process is left in the sandbox's namespace.
//
// Stop needs only the recorded identity, so it works from any process and on any release's gateway. It is idempotent.
func Stop(gateway proc.Identity) {
	gateway.End(syscall.SIGTERM, stopTimeout)
	gateway.Kill()
}

// inheritedFiles returns the descriptors that the gateway opens as HostNamespace and SandboxNamespace.
func (g *Gateway) inheritedFiles(hostNamespace *os.File) []*os.File {
	return []*os.File{hostNamespace, g.sandboxNamespace}
}

func (g *Gateway) closeNamespaces() {
	_ = g.gatewayNamespace.Close()
	_ = g.sandboxNamespace.Close()
}

// openHostNamespace opens the shim's own network namespace. It does not use /proc/self, because that is the main
// thread's, which netns.Do may have moved for the moment.
func openHostNamespace() (*os.File, error) {
	return os.Open("/proc/thread-self/ns/net")
}

// pathOf returns a path through which this process can open a file again.
func pathOf(file *os.File) string {
	return fmt.Sprintf("/proc/self/fd/%d", file.Fd())
}
