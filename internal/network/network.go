// Package network limits a sandbox's network, in the same way for every backend.
//
// It starts a gateway: a process with a network namespace of its own, which takes
// the interfaces that the client made and gives the sandbox look-alikes that lead
// to it. Whatever the sandbox sends passes there, and if the process dies, the
// shim takes the interfaces down. Package gateway is that process.
package network

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/log"
	"gvisor.dev/gvisor/pkg/cleanup"

	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Program is the gateway's binary, which is beside the shim's.
const Program = "bulkhead-gateway"

// The gateway inherits these network namespaces.
const (
	NodeNamespace    = "/proc/self/fd/3"
	SandboxNamespace = "/proc/self/fd/4"
)

var (
	// Address4 is the gateway's own. It answers DNS there.
	Address4 = netip.MustParseAddr("169.254.98.104")
	// Address6 is the same for IPv6.
	Address6 = netip.MustParseAddr("fd62:756c:6b68::1")
	// DockerResolver listens inside the namespace of a container on a user network.
	DockerResolver = netip.MustParseAddr("127.0.0.11")
)

// Modes are those that a backend can enforce if it takes its interfaces from its PID's namespace at Start.
func Modes() []policy.EgressMode {
	return []policy.EgressMode{policy.EgressPublic, policy.EgressAllowlist, policy.EgressNone}
}

// Config are what a gateway reads from its stdin.
type Config struct {
	Enforced policy.EgressMode
	policy.Network
	// SharedStack is whether the workload's own sockets are in the sandbox's namespace, as on runc.
	SharedStack bool
	// Docker is whether DockerResolver listens there.
	Docker bool
	// Count asks for the number of blocked attempts.
	Count bool
	// Conf is the resolv.conf that the client gave the workload.
	Conf ResolvConf
	// GiveBack asks only for the clean-up of an earlier gateway, in whose namespace the program has been started.
	GiveBack *netns.MovedInterfaces `json:",omitempty"`
}

// Report is a line of a gateway's stdout. The first says whether it could start.
type Report struct {
	Error   string   `json:",omitempty"`
	Attempt *Attempt `json:",omitempty"`
	// Blocked counts attempts since the last such Report, recorded or not.
	Blocked int `json:",omitempty"`
	// Taken is in the first Report.
	Taken *netns.MovedInterfaces `json:",omitempty"`
}

// What became of an Attempt.
const (
	Blocked    = "blocked"
	WouldBlock = "would-block"
	Allowed    = "allowed"
	// Unrecorded stands for attempts that came too fast to be recorded one by one.
	Unrecorded = "unrecorded"
)

// Attempt is a connection or a DNS query, as the audit log has it.
type Attempt struct {
	Action string `json:"action,omitempty"`
	// Protocol is tcp, udp, icmp, dns, or an IP protocol's number.
	Protocol string     `json:"protocol,omitempty"`
	Name     string     `json:"name,omitempty"`
	Address  netip.Addr `json:"address,omitzero"`
	Port     uint16     `json:"port,omitempty"`
	// Allow has the entries of network.allow that it needs.
	Allow   []string `json:"allow,omitempty"`
	Detail  string   `json:"detail,omitempty"`
	Dropped int      `json:"dropped,omitempty"`
}

// Plan returns the orders for the gateway of the sandbox whose process is pid, or nil if it needs none.
func Plan(d *policy.Decision, pid int, conf ResolvConf) *Config {
	o := &Config{Enforced: d.Egress, Network: d.Network, SharedStack: d.Backend.Isolation == policy.IsolationContainer, Conf: conf,
		Count: d.Monitor.Needs(policy.EventEgress)}
	// A backend with a stack of its own does without interfaces by itself, but cannot reach the namespace's loopback.
	// Another shim's PID need not be in the container's namespace at all.
	if d.HostNetwork || d.Backend.Shim != "" || o.SharedStack && o.Watched == policy.EgressOpen || !o.SharedStack && o.Enforced == policy.EgressNone {
		return nil
	}
	sockets, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/udp", pid))
	if o.Docker = strings.Contains(string(sockets), ": 0B00007F:"); !o.Docker && o.Watched == policy.EgressOpen {
		return nil
	}
	return o
}

// Gateway is a running gateway.
type Gateway struct {
	namespaces namespaces
	taken      netns.MovedInterfaces
	// ended is closed when the process has ended, and all its reports have been passed on.
	ended chan struct{}
	// unfinished, which is set by then, is whether the sandbox's namespace has yet to be restored.
	unfinished bool
}

// Start puts a gateway between the namespace of pid and the network. It calls
// record before the gateway changes anything, report for each attempt that is to be
// recorded, and blocked with the numbers that Count asks for.
func Start(ctx context.Context, o *Config, pid int, record func(proc.Identity) error, report func(Attempt), blocked func(int)) (*Gateway, error) {
	sandbox, err := os.Open(netns.Of(pid))
	if err != nil {
		return nil, fmt.Errorf("open the sandbox's network namespace: %w", err)
	}
	g := &Gateway{namespaces: namespaces{sandbox: sandbox}, ended: make(chan struct{})}
	undo := cleanup.Make(func() { g.namespaces.close() })
	defer undo.Clean()
	process, orders, reports, err := spawn(g.namespaces)
	if err != nil {
		return nil, fmt.Errorf("start %s, which belongs beside the shim: %w", Program, err)
	}
	// It does nothing until it has its orders, and exits if the shim dies first.
	err = record(proc.Identify(process.Pid()))
	if err == nil {
		g.namespaces.gateway, err = os.Open(netns.Of(process.Pid()))
	}
	if err == nil {
		err = json.NewEncoder(orders).Encode(o)
	}
	_ = orders.Close()
	lines := bufio.NewScanner(reports)
	lines.Buffer(nil, math.MaxInt) // the first line has all the routes of the client's interfaces
	if err == nil {
		g.taken, err = awaitReady(ctx, reports, lines)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("set up egress %s: %w", o.Enforced, err), reports.Close())
	}
	undo.Release()
	silent := make(chan struct{})
	go func() {
		defer close(g.ended)
		exit := process.Wait()
		left, err := g.disconnect()
		if err != nil {
			log.G(ctx).WithError(err).Warn("could not take down the interfaces of a gateway that has ended")
		}
		g.unfinished = left || exit.Status != 0
		<-silent
	}()
	go func() {
		defer close(silent)
		defer reports.Close()
		for lines.Scan() {
			var r Report
			if json.Unmarshal(lines.Bytes(), &r) == nil && r.Attempt != nil {
				report(*r.Attempt)
			} else if r.Blocked > 0 {
				blocked(r.Blocked)
			}
		}
	}()
	return g, nil
}

// spawn starts the program in the gateway's namespace, or in a new one if there is none yet.
func spawn(ns namespaces) (_ *child.Process, orders, reports *os.File, err error) {
	self, selfErr := os.Executable()
	node, nodeErr := os.Open("/proc/thread-self/ns/net")
	stdin, orders, inErr := os.Pipe()
	reports, stdout, outErr := os.Pipe()
	defer func() { _, _, _ = node.Close(), stdin.Close(), stdout.Close() }()
	var process *child.Process
	if err = errors.Join(selfErr, nodeErr, inErr, outErr); err == nil {
		cmd := exec.Command(filepath.Join(filepath.Dir(self), Program))
		cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles, cmd.Env = stdin, stdout, os.Stderr, []*os.File{node, ns.sandbox}, []string{}
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
		start := func() (err error) {
			process, err = child.Start(cmd, nil)
			return err
		}
		if ns.gateway == nil {
			cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWNET
			err = start()
		} else {
			err = ns.inGateway(start)
		}
	}
	if err != nil {
		_, _ = orders.Close(), reports.Close()
	}
	return process, orders, reports, err
}

func awaitReady(ctx context.Context, reports *os.File, lines *bufio.Scanner) (taken netns.MovedInterfaces, err error) {
	stop := context.AfterFunc(ctx, func() { _ = reports.SetReadDeadline(time.Now()) })
	first := Report{Taken: &taken}
	if answered := lines.Scan(); !stop() || !answered || json.Unmarshal(lines.Bytes(), &first) != nil {
		return taken, errors.Join(errors.New(Program+" did not answer"), ctx.Err())
	}
	if first.Error != "" {
		return taken, errors.New(first.Error)
	}
	return taken, nil
}

// Wait returns once the gateway has ended, and all that it reported has been passed on.
func (g *Gateway) Wait() { <-g.ended }

// Stop ends a gateway, which gives the interfaces back if no process is left in
// the sandbox's namespace. It works from any process, and more than once.
func Stop(gateway proc.Identity) {
	gateway.End(syscall.SIGTERM, 10*time.Second)
	gateway.Kill()
}
