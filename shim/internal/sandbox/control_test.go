package sandbox_test

import (
	"context"
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
)

const listed = `network = { egress = "allowlist", allow = ["a.example:443", "*.b.example"], deny = ["gist.b.example"] }`

func (f *fixture) destination(text string) policy.Destination {
	destination, err := policy.ParseDestination(text)
	require.NoError(f.t, err)
	return destination
}

// ask sends a request to the control socket of the sandbox "app".
func (f *fixture) ask(request control.Request) (control.Response, error) {
	return f.Host.Control("app")(request)
}

func (f *fixture) mustAsk(request control.Request) control.Response {
	response, err := f.ask(request)
	require.NoError(f.t, err)
	return response
}

func (f *fixture) allowing(text string, duration time.Duration) control.Request {
	return control.Request{Allow: &control.Grant{Destination: f.destination(text), For: duration}}
}

func (f *fixture) revoking(text string) control.Request {
	return control.Request{Revoke: new(f.destination(text))}
}

// passes reports whether the first gateway lets a name through on port 443.
func (f *fixture) passes(name string) bool {
	verdict, err := f.Host.Gateways()[0].Check(f.t.Context(), egress.Target{Name: name, Port: 443})
	require.NoError(f.t, err)
	return verdict.Allowed
}

// changes summarizes the network records in the audit log.
func (f *fixture) changes() []string {
	var summaries []string
	for _, record := range f.AuditRecords() {
		if record.Event == "network" {
			summaries = append(summaries, fmt.Sprint(record.Action, " ", record.Allow))
		}
	}
	return summaries
}

func TestAChangeIsAuditedBeforeItActs(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		f.run("app")
		var seen [][]string
		f.Host.OnUpdate = func(context.Context) (int, error) {
			seen = append(seen, f.changes())
			return 3, nil
		}

		f.mustAsk(f.allowing("new.example:443", 0))
		assert.True(t, f.passes("new.example"))
		assert.Equal(t, 3, f.mustAsk(f.revoking("new.example")).Outcome.Ended)
		assert.False(t, f.passes("new.example"))

		assert.Equal(t, [][]string{{"allow [new.example:443]"}, {"allow [new.example:443]", "revoke [new.example]"}}, seen)
	})
}

func TestWithoutTheAuditLogOnlyARevocationActs(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		f.run("app")
		defer f.BreakAuditLog()()

		_, err := f.ask(f.allowing("new.example", 0))
		require.ErrorContains(t, err, "the audit log cannot be written")
		assert.False(t, f.passes("new.example"))

		f.mustAsk(f.revoking("a.example"))
		assert.False(t, f.passes("a.example"))
	})
}

func TestAChangeBeforeStartReachesTheGateway(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		c := f.create("app")
		f.mustAsk(f.revoking("a.example"))
		assert.False(t, f.mustAsk(control.Request{Check: &egress.Target{Name: "a.example", Port: 443}}).Verdict.Allowed)

		f.start(c)
		assert.False(t, f.passes("a.example"))
	})
}

func TestATimedGrantEndsWithARecord(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		f.run("app")
		f.mustAsk(f.allowing("long.example", 2*time.Hour))
		f.mustAsk(f.allowing("short.example", time.Hour))

		time.Sleep(time.Hour)
		synctest.Wait()
		assert.Equal(t, []string{"allow [long.example]", "allow [short.example]", "expire [short.example]"}, f.changes())
		assert.Len(t, f.mustAsk(control.Request{Show: true}).Status.Rules.Changes, 1)

		time.Sleep(time.Hour)
		synctest.Wait()
		assert.Equal(t, []string{"expire [short.example]", "expire [long.example]"}, f.changes()[2:])
	})
}

func TestAGatewayThatHangsInAChangeGetsItsPodKilled(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		f.run("app", sandboxtest.Pause("app"))
		f.run("member", sandboxtest.MemberOf("app"))
		f.Host.OnUpdate = func(ctx context.Context) (int, error) {
			<-ctx.Done()
			return 0, ctx.Err()
		}

		_, err := f.ask(f.revoking("a.example"))
		require.ErrorContains(t, err, "it was killed")
		const reason = "its egress rules could not be changed"
		assert.Equal(t, map[string]string{"app": reason, "member": reason}, f.exitReasons())
	})
}

func TestRefusedGrants(t *testing.T) {
	for _, c := range []struct {
		settings, destination, want string
		prepare                     func(*fixture)
	}{
		{settings: listed, destination: "gist.b.example:443", want: "network.deny has gist.b.example"},
		{settings: `network.egress = "none"`, destination: "x.example", want: "egress is none"},
		{settings: "", destination: "x.example", want: "no rules to change"},
		{listed, "x.example", "has stopped", func(f *fixture) { f.exit("app") }},
		{listed, "x.example", "earlier release", func(f *fixture) { f.Host.Fail("TakesCalls", errInjected) }},
	} {
		withManager(t, c.settings, func(t *testing.T, f *fixture) {
			f.run("app")
			if c.prepare != nil {
				c.prepare(f)
			}
			_, err := f.ask(f.allowing(c.destination, 0))
			require.ErrorAs(t, err, new(control.Refusal))
			require.ErrorContains(t, err, c.want)
			assert.Empty(t, f.changes())
		})
	}
}

func TestAChangeSaysWhereItDoesLessThanItSeemsTo(t *testing.T) {
	const withAddress = `network = { egress = "allowlist", allow = ["a.example:443", "203.0.113.0/24:443"] }`
	for _, c := range []struct {
		settings, revoke, allow, want string
	}{
		{settings: listed, revoke: "a.example:443"},
		{settings: listed, revoke: "x.b.example"},
		{settings: listed, revoke: "x.b.example:443", want: "other ports are still allowed by *.b.example (network.allow)"},
		{settings: listed, revoke: "typo.example", want: "no entry allowed this name"},
		{settings: withAddress, revoke: "a.example", want: "still reachable if its address is in 203.0.113.0/24:443"},
		{settings: withAddress, revoke: "203.0.113.7"},
		{settings: filtered, revoke: "a.example", want: "only best effort"},
		{settings: listed, allow: "new.example"},
		{settings: listed, allow: "*.example:443", want: "network.deny still blocks gist.b.example"},
		{settings: listed, allow: "a.example:443", want: "stays allowed after the grant has ended"},
	} {
		withManager(t, c.settings, func(t *testing.T, f *fixture) {
			f.run("app")
			var notes []string
			if c.revoke != "" {
				notes = f.mustAsk(f.revoking(c.revoke)).Outcome.Notes
			} else {
				notes = f.mustAsk(f.allowing(c.allow, time.Hour)).Outcome.Notes
			}

			if c.want == "" {
				assert.Empty(t, notes, c)
			} else if assert.Len(t, notes, 1, c) {
				assert.Contains(t, notes[0], c.want)
			}
		})
	}
}

func (f *fixture) block(attempt network.Attempt) {
	attempt.Action = network.Blocked
	f.Host.Gateways()[0].Callbacks.Attempt(attempt)
}

// blocked summarizes each blocked destination as its name, its count and the grants that it needs.
func (f *fixture) blocked() []string {
	var summaries []string
	for _, blocked := range f.mustAsk(control.Request{Show: true}).Status.Blocked {
		summary := fmt.Sprint(blocked.Name, " ", blocked.Count)
		for _, need := range blocked.Needs {
			summary += " " + need.Destination.String()
		}
		summaries = append(summaries, summary)
	}
	return summaries
}

func TestABlockedDestinationIsListedUntilItIsAllowed(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		f.run("app")
		f.mustAsk(f.revoking("x.b.example"))
		query := network.Attempt{Protocol: "dns", Name: "git.example", Allow: []string{"git.example:443"}}
		f.block(query)
		f.block(network.Attempt{Protocol: "dns", Name: "db.b.example", AllowPrivate: []string{"db.b.example:5432"}})
		f.block(network.Attempt{Protocol: "tcp", Name: "gist.b.example", Port: 443})
		f.block(network.Attempt{Protocol: "tcp", Name: "x.b.example", Port: 80})
		f.block(network.Attempt{Protocol: "tcp", Name: "a.example", Port: 443, Detail: "it is not TLS"})
		f.block(query)
		assert.Equal(t, []string{
			"db.b.example 1 db.b.example:5432", "gist.b.example 1", "x.b.example 1 x.b.example:80", "a.example 1",
			"git.example 2 git.example:443",
		}, f.blocked())

		f.mustAsk(f.allowing("git.example:22", 0))
		f.mustAsk(f.allowing("x.b.example:80", 0))
		f.mustAsk(control.Request{Allow: &control.Grant{Destination: f.destination("db.b.example"), Private: true}})
		assert.Equal(t, []string{"gist.b.example 1", "a.example 1"}, f.blocked())
	})
}

func TestTheBlockedListKeepsOnlyTheLatestDestinations(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		f.run("app")
		for i := range 300 {
			f.block(network.Attempt{Protocol: "dns", Name: fmt.Sprintf("n%d.example", i)})
		}
		status := f.mustAsk(control.Request{Show: true}).Status
		require.Len(t, status.Blocked, 256)
		assert.Equal(t, 44, status.Forgotten)
		assert.Equal(t, "n299.example", status.Blocked[255].Name)
	})
}

func TestAConnectRecordHasTheNameThatLastResolvedToItsAddress(t *testing.T) {
	withManager(t, listed+"\nmonitor.events = [\"connect\"]", func(t *testing.T, f *fixture) {
		f.run(pod, sandboxtest.Pause(pod))
		f.run("member", sandboxtest.MemberOf(pod))
		gateway := f.Host.Gateways()[0]
		assert.True(t, gateway.Config.ReportNames)

		resolve := func(name string, address netip.Addr) {
			gateway.Callbacks.Resolved(network.Resolved{Name: name, Addresses: []netip.Addr{address}})
		}
		connect := func(address string) string {
			event := backends.Event{Kind: policy.EventConnect, Address: netip.MustParseAddrPort(address)}
			f.Backend.Container("member").Request.Report(event)
			records := f.AuditRecords()
			return records[len(records)-1].Name
		}

		address := netip.MustParseAddr("203.0.113.1")
		resolve("a.example", address)
		resolve("x.b.example", address)
		assert.Equal(t, "x.b.example", connect("203.0.113.1:443"))
		assert.Equal(t, "x.b.example", connect("[::ffff:203.0.113.1]:443"))
		assert.Empty(t, connect("203.0.113.2:443"))

		for range 5000 {
			address = address.Next()
			resolve("flood.b.example", address)
		}
		assert.Empty(t, connect("203.0.113.1:443"), "the table is bounded")
	})
}

func TestACreateFailsWithoutItsControlSocket(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		f.Host.Fail("ServeControl", errInjected)
		request := f.Request("app")
		c, err := f.Manager.Admit(t.Context(), request)
		require.NoError(t, err)

		require.ErrorIs(t, c.Create(t.Context(), backends.Stdio{}), errInjected)
		c.Abandon(t.Context())
		f.AssertNothingLeft(request)
	})
}
