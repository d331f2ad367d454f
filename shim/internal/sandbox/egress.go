package sandbox

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// This file keeps a sandbox's egress rules, and keeps its gateways in step with them.

// egressState holds the rules in force. They start as those of the root container's plan.
type egressState struct {
	// changeMu is held for the whole of a change, and while a gateway starts or is dropped. So each gateway either starts
	// with a change or is sent it.
	changeMu sync.Mutex

	// mu guards the fields below. Whoever writes to them holds changeMu too.
	mu sync.Mutex
	// judge has the rules, including the grants that have ended but have no expire record yet.
	judge *egress.Judge
	// gateways holds each gateway by the container that it was started for.
	gateways    map[*Container]Gateway
	expiryTimer *time.Timer
	closed      bool
}

func (e *egressState) currentJudge() *egress.Judge {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.judge
}

// rules returns the rules that hold now.
func (e *egressState) rules() egress.Rules {
	return e.currentJudge().At(time.Now())
}

func (e *egressState) gatewayOf(c *Container) Gateway {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.gateways[c]
}

// startGateway calls start with the rules that hold now, and has the gateway sent every later change.
func (e *egressState) startGateway(c *Container, start func(egress.Rules) (Gateway, error)) (Gateway, error) {
	e.changeMu.Lock()
	defer e.changeMu.Unlock()

	gateway, err := start(e.rules())
	if err != nil {
		return nil, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.gateways[c] = gateway
	return gateway, nil
}

// dropGateway must be called before a container's gateway is stopped, or a change would fail on it and kill the sandbox.
func (e *egressState) dropGateway(c *Container) {
	if e.gatewayOf(c) == nil {
		return
	}
	e.changeMu.Lock()
	defer e.changeMu.Unlock()
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.gateways, c)
}

// close waits for a change that is under way, which could otherwise write the root container's record again after its
// removal. It refuses all later ones.
func (e *egressState) close() {
	e.changeMu.Lock()
	defer e.changeMu.Unlock()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	if e.expiryTimer != nil {
		e.expiryTimer.Stop()
	}
}

const errStopped = control.Refusal("it has stopped")

func (s *Sandbox) hasStopped() bool {
	return !slices.ContainsFunc(s.containers(), func(c *Container) bool { return c.status() != state.Stopped })
}

// beginChange returns the rules to change, unless the sandbox takes no change. The caller must hold changeMu.
func (s *Sandbox) beginChange(ctx context.Context) (egress.Rules, error) {
	if s.egress.closed || s.hasStopped() {
		return egress.Rules{}, errStopped
	}
	for gateway := range maps.Values(s.egress.gateways) {
		if !gateway.TakesCalls() {
			return egress.Rules{}, control.Refusal("it cannot be changed, because its gateway is of an earlier release; " +
				"install all of bulkhead's programs from one release, and start the container again")
		}
	}
	return s.expireGrants(ctx), nil
}

// applyRules sends new rules to every gateway, and returns the number of connections that this has ended. If that fails,
// it kills the sandbox, since nobody knows which rules hold. The caller must hold changeMu.
func (s *Sandbox) applyRules(ctx context.Context, rules egress.Rules) (ended int, err error) {
	s.setRules(ctx, rules)

	updateCtx, cancel := context.WithTimeout(ctx, control.ChangeTimeout)
	defer cancel()
	for c, gateway := range s.egress.gateways {
		count, err := c.updateGateway(updateCtx, gateway, rules)
		if err != nil {
			s.Kill(ctx, reasonChangeFailed)
			return 0, fmt.Errorf("it was killed, because its gateway did not apply the change: %w", err)
		}
		ended += count
	}
	return ended, nil
}

// setRules stores the rules, and schedules the next expire record. The caller must hold changeMu.
func (s *Sandbox) setRules(ctx context.Context, rules egress.Rules) {
	judge := egress.NewOfflineJudge(rules)
	e := &s.egress
	e.mu.Lock()
	defer e.mu.Unlock()

	e.judge = judge
	if e.expiryTimer != nil {
		e.expiryTimer.Stop()
	}
	if next := rules.NextExpiry(); !next.IsZero() {
		e.expiryTimer = time.AfterFunc(time.Until(next), func() {
			e.changeMu.Lock()
			defer e.changeMu.Unlock()
			// This records the expiry, unless the sandbox has stopped. The gateways end the grant by themselves, but only
			// the shim can keep a busy workload from delaying that.
			if rules, err := s.beginChange(ctx); err == nil {
				_, err = s.applyRules(ctx, rules)
				warn(ctx, "end a timed grant", err)
			}
		})
	}
}

// expireGrants records the grants that have ended, and returns the rules without them. The gateways end them by
// themselves. The caller must hold changeMu.
func (s *Sandbox) expireGrants(ctx context.Context) egress.Rules {
	now := time.Now()
	rules := s.egress.currentJudge().Rules
	for _, change := range rules.Changes {
		if !change.Expires.IsZero() && !now.Before(change.Expires) {
			detail := "the grant of " + control.FormatDestination(change.Destination) + " has ended"
			s.root.appendAudit(ctx, changeRecord("expire", change, detail))
		}
	}
	rules = rules.At(now)
	s.setRules(ctx, rules)
	return rules
}

// changeRecord returns the audit record of a grant, its end, or a revocation.
func changeRecord(action string, change egress.Change, detail string) audit.Record {
	record := audit.Record{Event: audit.Network, Attempt: network.Attempt{Action: action, Detail: detail}}
	destination := []string{control.FormatDestination(change.Destination)}
	if change.Private {
		record.AllowPrivate = destination
	} else {
		record.Allow = destination
	}
	return record
}

// auditChange writes the record of a change, which must not be made if that fails.
func (s *Sandbox) auditChange(entry audit.Record) error {
	record := s.root.Record()
	// This is not auditLog.append, which would put a change that was never made in containerd's log.
	if err := audit.Append(record.AuditPath, withContainer(entry, record)); err != nil {
		return fmt.Errorf("nothing was changed, because the audit log cannot be written (%w); free some space", err)
	}
	return nil
}
