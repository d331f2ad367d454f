package integration

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// peakMemory returns the most that a process has had resident, in bytes.
func peakMemory(pid int) int {
	return 1024 * must(strconv.Atoi(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindStringSubmatch(read(fmt.Sprintf("/proc/%d/status", pid)))[1]))
}

func TestEgressKeepsItsSizeUnderAFlood(t *testing.T) {
	needBackend(t, "runc") // the gateway is the same for all
	i := newInternet(t)
	n := newNode(t, sharedDaemon(t), "default").withProfile("runc", egressProfile("allowlist"))
	network, _ := i.connected(t)
	b := n.serve(network.spec(), i.clients(t, ""))
	flood := count(100_000, 500)
	for _, kind := range []string{"allowed-names", "blocked-names", "blocked-connections", "relayed-connections"} {
		require.Equal(t, result{}, b.exec(fmt.Sprint("/test/probe flood ", kind, " ", flood)), kind)
		t.Logf("after %d %s, the gateway has had %d MiB and the shim %d MiB", flood, kind, peakMemory(b.gatewayPid())/mib, peakMemory(b.shimPid())/mib)
	}
	assert.Less(t, peakMemory(b.gatewayPid()), 48*mib)
	assert.Less(t, peakMemory(b.shimPid()), 48*mib)
	assert.Less(t, len(n.attempts(b.ID())), 1000)
	assert.Equal(t, result{}, b.exec(curl+"https://site.test/"))
}

// BenchmarkEgress has curl measure itself in three sandboxes, which take turns.
func BenchmarkEgress(b *testing.B) {
	for _, backend := range []string{"runc", "gvisor"} {
		b.Run(backend, func(b *testing.B) {
			i, n := newInternet(b), newNode(b, sharedDaemon(b), "default")
			const base = "waive = ['mount.protected']\nnetwork.resolvers = ['" + resolverAddress + "']\n"
			boxes := map[string]*box{}
			for rule, settings := range map[string]string{
				"open":    "",
				"address": "network.egress = 'allowlist'\nnetwork.allow = ['site.test', '" + siteAddress + "']",
				"name":    "network.egress = 'allowlist'\nnetwork.allow = ['site.test']",
			} {
				network, _ := i.connected(b)
				boxes[rule] = n.withProfile(backend, base+settings).define(newID(), "exec sleep 10000", network.spec(), i.clients(b, "nameserver "+resolverAddress)).start(nil)
			}
			plain, encrypted, first, later := samples{}, samples{}, samples{}, samples{}
			const speed, took = curl + "-w '%{speed_download}' ", curl + "-w '%{time_total} ' https://site.test/"
			measure := func(into samples, command string, scale float64) {
				for rule, box := range boxes {
					got := box.exec(command)
					require.Zero(b, got.code, got.stderr)
					for field := range strings.FieldsSeq(got.stdout) {
						into.add(rule, scale*must(strconv.ParseFloat(field, 64)))
					}
				}
			}
			for b.Loop() {
				measure(plain, speed+"http://site.test/zeros/256", 1.0/mib)
				measure(encrypted, speed+"https://site.test/zeros/128", 1.0/mib)
				measure(later, "for i in 1 2 3 4 5; do "+took+"; done", 1000)
				time.Sleep(time.Second) // for the gateways to forget the name
				measure(first, took, 1000)
			}
			rules := []string{"open", "address", "name"}
			plain.show(backend+": HTTP download, MiB/s", 50, rules...)
			encrypted.show(backend+": HTTPS download, MiB/s", 50, rules...)
			later.show(backend+": new HTTPS connection, ms", 50, rules...)
			first.show(backend+": the same after a pause, ms", 50, rules...)
		})
	}
}
