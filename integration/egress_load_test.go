package integration

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// peakMemory returns a process's peak resident set size, in bytes.
func peakMemory(pid int) int {
	kb := kilobytes(fmt.Sprintf("/proc/%d/status", pid), "VmHWM")
	if kb == 0 {
		panic(fmt.Sprintf("process %d has exited", pid))
	}
	return kb * 1024
}

func TestEgressKeepsItsSizeUnderAFlood(t *testing.T) {
	slowUnderEmulation(t)
	needBackend(t, "runc") // The gateway is the same on every backend.
	inet := newFakeInternet(t)
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", egressProfile("allowlist"))
	ns, _ := inet.newConnectedNetns(t)
	c := h.startIdle(ns.spec(), inet.withNetworkTools(t, ""))
	flood := scaled(100_000, 500)
	for _, kind := range []string{"allowed-names", "blocked-names", "blocked-connections", "relayed-connections"} {
		require.Equal(t, result{}, c.exec(fmt.Sprint("/test/probe flood ", kind, " ", flood)), kind)
		t.Logf("after %d %s, the proxy has had %d MiB, the gateway %d MiB and the shim %d MiB", flood, kind,
			peakMemory(c.proxyPid())/mib, peakMemory(c.gatewayPid())/mib, peakMemory(c.shimPid())/mib)
	}
	assert.Less(t, peakMemory(c.proxyPid()), 48*mib)
	assert.Less(t, peakMemory(c.gatewayPid()), 24*mib)
	if os.Getenv("GORACE") == "" { // The race detector multiplies the memory that the shim uses.
		assert.Less(t, peakMemory(c.shimPid()), 48*mib)
	}
	assert.Less(t, len(h.egressAttempts(c.ID())), 1000)
	assert.Equal(t, result{}, c.exec(curl+"https://site.test/"))
}

// BenchmarkEgress has curl measure itself in three sandboxes, which take turns.
func BenchmarkEgress(b *testing.B) {
	for _, backend := range []string{"runc", "gvisor"} {
		b.Run(backend, func(b *testing.B) {
			inet := newFakeInternet(b)
			h := newHost(b, sharedDaemon(b), "default")
			const base = "waive = ['mount.protected']\nnetwork.resolvers = ['" + resolverAddress + "']\n"
			containers := map[string]*container{}
			for rule, settings := range map[string]string{
				"open":    "",
				"address": "network.egress = 'allowlist'\nnetwork.allow = ['site.test', '" + siteAddress + "']",
				"name":    "network.egress = 'allowlist'\nnetwork.allow = ['site.test']",
			} {
				ns, _ := inet.newConnectedNetns(b)
				containers[rule] = h.withProfile(backend, base+settings).newContainer(newID(), "exec sleep 10000",
					ns.spec(), inet.withNetworkTools(b, "nameserver "+resolverAddress)).start(nil)
			}
			plain := samples{}
			encrypted := samples{}
			first := samples{}
			later := samples{}
			const speed, stepDurations = curl + "-w '%{speed_download}' ", curl + "-w '%{time_total} ' https://site.test/"
			measure := func(into samples, command string, scale float64) {
				for rule, c := range containers {
					got := c.exec(command)
					require.Zero(b, got.code, got.stderr)
					for field := range strings.FieldsSeq(got.stdout) {
						into.add(rule, scale*must(strconv.ParseFloat(field, 64)))
					}
				}
			}
			for b.Loop() {
				measure(plain, speed+"http://site.test/zeros/256", 1.0/mib)
				measure(encrypted, speed+"https://site.test/zeros/128", 1.0/mib)
				measure(later, "for i in 1 2 3 4 5; do "+stepDurations+"; done", 1000)
				time.Sleep(time.Second) // Let the gateways' DNS caches expire.
				measure(first, stepDurations, 1000)
			}
			rules := []string{"open", "address", "name"}
			plain.show(backend+": HTTP download, MiB/s", 50, rules...)
			encrypted.show(backend+": HTTPS download, MiB/s", 50, rules...)
			later.show(backend+": new HTTPS connection, ms", 50, rules...)
			first.show(backend+": the same after a pause, ms", 50, rules...)
		})
	}
}
