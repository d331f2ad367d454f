package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// events returns a container's records of one kind.
func (n *node) events(id string, kinds ...string) []record {
	return slices.DeleteFunc(n.records(id), func(r record) bool { return !slices.Contains(kinds, r.Event) })
}

// runScript runs a script from a file, so that it is not in the arguments, and returns the container's ID.
func (n *node) runScript(text string, opts ...oci.SpecOpts) (string, result) {
	file := bind(write(n, n.TempDir()+"/script", text), "/script", "ro")
	b := n.define(newID(), "", append(opts, file, withProbe(n, "/probe"), oci.WithProcessArgs("/bin/sh", "/script"))...).start(nil)
	return b.container.ID(), b.finish()
}

func TestMonitorGivesTheSameEventsOnEveryBackend(t *testing.T) {
	const profile = "monitor = { events = ['exec', 'connect', 'write'], paths = ['/etc'], redact = ['--token \\S+'] }"
	onEachMonitor(t, profile, func(t *testing.T, n *node) {
		id, got := n.runScript(`cd /etc; /bin/true --token abc "$KEY" plain; echo new >file; /bin/cat file >/root/elsewhere
			/probe tcp 127.0.0.1:9 2>/dev/null; /probe tcp 192.0.2.7:80 2>/dev/null; /bin/missing 2>/dev/null
			printf '#!/bin/sh\n/bin/false\nexit' >/root/tool; /bin/chmod 755 /root /root/tool; /root/tool one
			/bin/su user -c 'exec /bin/id' >/dev/null; exit 0`, oci.WithEnv([]string{"KEY=hunter2-secret"}))
		require.Equal(t, result{}, got)
		var told []string
		programs := map[int]string{}
		for _, r := range n.events(id, "exec", "connect", "write") {
			switch r.Event {
			case "exec":
				told = append(told, fmt.Sprintf("%s %v in %s as %d from %s", r.Program, r.Args[1:], r.Cwd, r.UID, programs[r.Parent]))
				programs[r.Pid] = r.Program
			case "connect":
				told = append(told, fmt.Sprintf("%s connects to %s:%d", programs[r.Pid], r.Address, r.Port))
			default:
				told = append(told, programs[r.Pid]+" writes "+r.Path)
			}
		}
		assert.Equal(t, []string{
			"/bin/sh [/script] in / as 0 from ",
			"/bin/true [[redacted] [redacted] [redacted] plain] in /etc as 0 from /bin/sh",
			"/bin/sh writes /etc/file",
			"/bin/cat [file] in /etc as 0 from /bin/sh",
			"/probe [tcp 127.0.0.1:9] in /etc as 0 from /bin/sh",
			"/probe connects to 127.0.0.1:9",
			"/probe [tcp 192.0.2.7:80] in /etc as 0 from /bin/sh",
			"/probe connects to 192.0.2.7:80",
			"/bin/chmod [755 /root /root/tool] in /etc as 0 from /bin/sh",
			"/root/tool [one] in /etc as 0 from /bin/sh",
			"/bin/false [] in /etc as 0 from /root/tool",
			"/bin/su [user -c exec /bin/id] in /etc as 0 from /bin/sh",
			"/bin/sh [-c exec /bin/id] in /etc as 1000 from /bin/sh",
			"/bin/id [] in /etc as 1000 from /bin/sh",
		}, told)
		assert.NotContains(t, read(n.auditLog), "hunter2")
	})
}

func TestMonitorSeesExecsAndAPodsContainers(t *testing.T) {
	inNamespace(t, "k8s.io", "monitor.events = 'exec'", func(t *testing.T, n *node) {
		pause := n.startPod()
		app := n.define(newID(), "/bin/echo ready; exec sleep 1000", inPod(pause)).start(nil)
		app.await("ready")
		app.startExec("/bin/uname; exit", nil, func(p *specs.Process) { p.Args[0] = "/bin/ash" }).finish()
		programs := func(b *box) (list []string) {
			for _, r := range n.events(b.ID(), "exec") {
				list = append(list, r.Program)
			}
			return list
		}
		eventually(t, "the exec's events", func() bool { return slices.Contains(programs(app), "/bin/uname") })
		assert.Subset(t, programs(app), []string{"/bin/echo", "/bin/ash"})
		assert.NotContains(t, programs(pause), "/bin/echo")
	})
}

func TestMonitorAccountsForEveryEvent(t *testing.T) {
	tally := func(n *node, id, kind string) (logged, dropped int) {
		for _, r := range n.events(id, "dropped") {
			dropped += r.Dropped
		}
		return len(n.events(id, kind)), dropped
	}
	onEachBackend(t, "monitor.events = ['exec']", func(t *testing.T, n *node) {
		execs, began := n.manyEvents(3000, 40), time.Now()
		id, _ := n.runScript(fmt.Sprintf("spawn() { i=0; while [ $((i += 1)) -le %d ]; do /bin/true; done; }; spawn & spawn; wait", execs/2))
		t.Logf("%.0f execs a second", float64(execs)/time.Since(began).Seconds())
		logged, dropped := tally(n, id, "exec")
		assert.Equal(t, []int{execs + 1, 0}, []int{logged, dropped})

		writes := n.manyEvents(100_000, 400)
		flood := fmt.Sprintf("i=0; while [ $((i += 1)) -le %d ]; do : >>/root/file; done", writes)
		id, _ = n.withProfile(n.backend, fmt.Sprintf("monitor = { events = ['write'], max_log = '%dKiB' }", n.manyEvents(4096, 20))).runScript(flood)
		logged, dropped = tally(n, id, "write")
		t.Logf("of %d writes, %d were logged and %d dropped", writes, logged, dropped)
		assert.Positive(t, dropped)
		assert.Equal(t, writes, logged+dropped)

		id, got := n.withProfile(n.backend, "monitor = { events = ['write'], max_log = '20KiB', on_flood = 'kill' }").runScript("while :; do : >>/root/file; done")
		assert.Equal(t, 137, got.code)
		assert.Equal(t, "killed because not all its events could be logged", n.exitRecord(id).Reason)
	})
}

func TestMonitorDeniesAProgramByAnyOfItsNames(t *testing.T) {
	const rule = "monitor.rules = [{ name = 'no tool', event = 'exec', program = '/link', action = 'deny'%s }]"
	onEachBackend(t, fmt.Sprintf(rule, ""), func(t *testing.T, n *node) {
		root, work := rootFolder(t, map[string]string{"link": "/bin/script"}), t.TempDir()
		const attempts = `/bin/script; /link; ln -s ../bin/script /bin/other; /bin/other; /bin/sh /link; cd /bin; ./script
			umount /bin/script; mv /bin/script /moved; ln /bin/script /hard; cp /bin/script /copy; chmod +x /bin/script /copy; /hard; /moved; /copy; /bin/script`
		try := func() (id, canary string) {
			write(t, work+"/canary", "")
			id, _ = n.runScript("exec >/work/canary; "+attempts, root, bind(work, "/work"))
			return id, read(work + "/canary")
		}
		id, canary := try()
		assert.Empty(t, canary)
		denied := n.events(id, "exec")
		require.NotEmpty(t, denied)
		assert.Equal(t, "deny by no tool: /bin/script", denied[0].Action+" by "+denied[0].Rule+": "+denied[0].Program)

		n.withProfile(n.backend, "")
		_, canary = try()
		assert.Contains(t, canary, "script\n", "without the rule it runs")

		n.withProfile(n.backend, fmt.Sprintf(rule, ", args = '*x*'"))
		assert.Contains(t, n.refusal("backend.none"), "it cannot deny what the rule 'no tool' matches")
	})
}

func TestMonitorKillsWithAReason(t *testing.T) {
	i := newInternet(t)
	for name, c := range map[string]struct{ rule, nearMiss, act, reason string }{
		"exec":    {"event = 'exec', program = 'uname', args = '*-a*'", "/bin/uname -r", "/bin/uname -a", "exec /bin/uname"},
		"connect": {"event = 'connect', address = '10.0.0.0/8:22'", "/probe tcp 10.9.0.5:23", "/probe tcp 10.9.0.5:22", "connect 10.9.0.5:22"},
		"write":   {"event = 'write', path = '/etc/*'", "read -r line </etc/passwd", "cd /etc; : >>passwd", "write /etc/passwd"},
		"execs":   {"event = 'exec', program = 'true', count = 5, within = '1h'", "/bin/true; /bin/true; /bin/true; /bin/true", "/bin/true", "5 exec events within 1h0m0s"},
		"egress":  {"event = 'egress', count = 3, within = '1h'", "/probe tcp 10.9.0.5:7; /probe tcp 10.9.0.5:7", "/probe tcp 10.9.0.5:7", "3 egress events within 1h0m0s"},
		"cpu":     {"event = 'cpu', cpus = 0.1, within = '3s'", "", "while :; do :; done", "CPUs for 3s"},
	} {
		t.Run(name, func(t *testing.T) {
			onEachBackend(t, "network.egress = 'public'\nmonitor.rules = [{ name = 'mine', action = 'kill', "+c.rule+" }]", func(t *testing.T, n *node) {
				network, _ := i.connected(t)
				if !testing.Short() {
					_, got := n.runScript(c.nearMiss+"\nsleep 0.2", network.spec())
					assert.Zero(t, got.code)
				}
				id, got := n.runScript(c.nearMiss+"\n"+c.act+"\nsleep 1000", network.spec())
				assert.Equal(t, 137, got.code)
				assert.Regexp(t, "^killed by the rule 'mine': .*"+c.reason+"$", n.exitRecord(id).Reason)
			})
		})
	}
}

func TestMonitorTellsAStoryInWhichAWorkloadsTextStaysText(t *testing.T) {
	onEachBackend(t, "monitor.events = ['exec', 'connect', 'write']", func(t *testing.T, n *node) {
		id, _ := n.runScript(`odd=$(printf 'x\n{"event":"exit"}\033[2J'); /bin/true "$odd"; : >"/root/$odd"
			/bin/ash -c '/bin/uname; /bin/uname; exit' >/dev/null; /probe tcp 127.0.0.1:9; exit 3`)
		n.exitRecord(id)
		story := command(nil, "bulkhead", "audit", "--file", n.auditLog, id).stdout
		assert.Contains(t, story, `
  processes
    /bin/sh /script
      /bin/true "x\n{\"event\":\"exit\"}\x1b[2J"
      /bin/ash -c "/bin/uname; /bin/uname; exit"
        /bin/uname  (2 times)
      /probe tcp 127.0.0.1:9
  destinations
    127.0.0.1:9
  files written
    /root/x?{"event":"exit"}?[2J
`)
		assert.Regexp(t, `code 3; it used at most [0-9.]+[KM]iB of memory`, story)
		assert.NotContains(t, story+command(nil, "bulkhead", "audit", "--file", n.auditLog).stdout, "\x1b")
	})
}

func TestMonitorThatIsOffAddsNothing(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve()
		assert.NotContains(t, read(b.bundle()+"/config.json"), "NOTIFY")
		assert.NotContains(t, strings.Join(names(t, b.bundle()), " "), "trace")
		assert.Len(t, n.records(b.ID()), 1)
	})
}

// BenchmarkMonitor compiles many small files, in two sandboxes that take turns.
func BenchmarkMonitor(b *testing.B) {
	const build = `cd /root; for i in $(seq 20); do echo "int f$i(int n) { return n * $i; }" >$i.c; gcc -O1 -c $i.c; done; ar rc all.a *.o; rm *.o`
	for _, backend := range []string{"runc", "gvisor"} {
		b.Run(backend, func(b *testing.B) {
			n := newNode(b, sharedDaemon(b), "default")
			boxes := map[string]*box{}
			for name, settings := range map[string]string{"off": "", "on": "monitor.events = ['exec', 'connect']"} {
				boxes[name] = n.withProfile(backend, "waive = ['mount.protected']\n"+settings).define(newID(), "exec sleep 10000", borrowPrograms()).start(nil)
			}
			times := samples{}
			for b.Loop() {
				for name, box := range boxes {
					times.time(name, func() { require.Equal(b, result{}, box.exec(build)) })
				}
			}
			times.show("A monitored build on "+backend+", ms", 50, "off", "on")
		})
	}
}
