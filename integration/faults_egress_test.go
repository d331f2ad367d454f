package integration

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// changeVictims are the processes that a change of a sandbox's rules passes through.
var changeVictims = []string{"the command", "the shim", "the gateway", "the proxy"}

// A change is of one port of an address, and its other ports must stay blocked throughout.
const (
	changedTarget = otherAddress + ":7"
	blockedTarget = otherAddress + ":4444"
	allowedTarget = listedAddress + ":4444"
)

// changeHarness cuts changes short, while the workload keeps trying an allowed and a blocked destination.
type changeHarness struct {
	inet   *fakeInternet
	random *rand.Rand
	// allowed and blocked have what arrives at the two destinations.
	allowed, blocked *journal
}

func TestFaultsDuringAChangeLeaveNothingAndOpenNothing(t *testing.T) {
	injectsFaults(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	ch := &changeHarness{inet: inet, allowed: inet.watchPort(allowedTarget), blocked: inet.watchPort(blockedTarget)}
	onBackends(t, func(t *testing.T, backend string) {
		ch.random = rand.New(rand.NewPCG(*seedFlag, 0))
		verbs := []string{"allow", "revoke"}
		for i := range cmp.Or(*faultsFlag, len(changeVictims)*len(verbs)) {
			victim := changeVictims[i%len(changeVictims)]
			verb := verbs[i/len(changeVictims)%len(verbs)]
			t.Run(fmt.Sprintf("%d, kill %s during %s", i, victim, verb), func(t *testing.T) {
				h := newHost(t, sharedDaemon(t), "default").withProfile(backend, allowing("site.test:443", allowedTarget))
				ch.runRound(h, victim, verb)
			})
		}
	})
}

// runRound runs one sandbox, with one fault. The host then checks that nothing is left.
func (ch *changeHarness) runRound(h *host, victim, verb string) {
	ch.inet.subnets = 0 // The last round's subnet is free again.
	ns, _ := ch.inet.newConnectedNetns(h)
	ch.allowed.take()
	c := h.newContainer(newID(), "exec /test/probe knock "+blockedTarget+" "+allowedTarget, ns.spec(),
		withProbe(h, "/test/probe")).start(nil)
	var arrived []string
	eventually(h, "the workload's attempts", func() bool {
		arrived = append(arrived, ch.allowed.take()...)
		return slices.Contains(arrived, "tcp") && slices.Contains(arrived, "udp")
	})

	// The opposite change comes first, and measures how long one takes.
	began := time.Now()
	h.operate("network", map[string]string{"allow": "revoke", "revoke": "allow"}[verb], c.ID(), changedTarget)
	delay := time.Duration(ch.random.Float64() * float64(time.Since(began)))

	pids := map[string]int{"the shim": c.shimPid(), "the gateway": c.gatewayPid(), "the proxy": c.proxyPid()}
	command := exec.CommandContext(h.ctx, filepath.Join(binDir, "bulkhead"), "network", verb, c.ID(), changedTarget)
	require.NoError(h, command.Start())
	pids["the command"] = command.Process.Pid
	time.Sleep(delay)
	require.NoError(h, syscall.Kill(pids[victim], syscall.SIGKILL))
	overdue := time.AfterFunc(waitTimeout, func() { _ = command.Process.Kill() })
	_ = command.Wait()
	assert.True(h, overdue.Stop(), "the command must not hang")

	switch victim {
	case "the command":
		// The sandbox runs on, and the operator can give the command again.
		h.operate("network", verb, c.ID(), changedTarget)
		assert.Equal(h, verb == "allow", c.exec("/test/probe tcp "+changedTarget).code == 0)
	case "the shim":
		c.awaitCleanup()
	default:
		assert.Equal(h, 137, c.finish().code)
	}
	c.remove()
	assert.Empty(h, ch.blocked.take(), "the blocked destination was reached")
	assert.Contains(h, ns.run("ip route"), "default via 10.200.")
}
