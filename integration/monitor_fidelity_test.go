package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const watchEverything = "monitor.events = ['exec', 'connect', 'write']"

// hideBTF makes the kernel look like one that cannot run bulkhead's eBPF programs, until the test ends.
func hideBTF(t *testing.T) {
	const dir = "/sys/kernel/btf"
	if _, err := os.Stat(dir); err != nil {
		return
	}
	require.NoError(t, unix.Mount("none", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

// onEachMonitor runs a story on each backend, and once more on runc with seccomp notifications in place of eBPF.
func onEachMonitor(t *testing.T, extra string, story func(t *testing.T, n *node)) {
	onEachBackend(t, extra, story)
	t.Run("runc without eBPF", func(t *testing.T) {
		needBackend(t, "runc")
		hideBTF(t)
		story(t, newNode(t, sharedDaemon(t), "default").withProfile("runc", extra))
	})
}

// needEBPF skips a test of what seccomp notifications cannot give.
func (n *node) needEBPF(t *testing.T) {
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err != nil && n.backend == "runc" {
		t.Skip("this kernel has no BTF, so runc is monitored with seccomp notifications")
	}
}

// manyEvents is count, with a fifth on gVisor, where each event takes many times as long.
func (n *node) manyEvents(full, reduced int) int {
	if n.backend == "gvisor" {
		full /= 5
	}
	return count(full, reduced)
}

func TestMonitorChangesNoResult(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		n.needEBPF(t)
		calls, lines := n.manyEvents(20_000, 100), n.manyEvents(500, 20)
		script := fmt.Sprintf(`/probe call signals %d
			for i in $(seq %d); do /bin/true & echo $i >>/dev/shm/out; done; wait; wc -l </dev/shm/out`, calls, lines)
		_, unwatched := n.runScript(script)
		require.Equal(t, result{stdout: fmt.Sprintf("map[connect:<nil>:%d open:<nil>:%[1]d]\n%d\n", calls, lines)}, unwatched)

		id, watched := n.withProfile(n.backend, watchEverything+"\nmonitor.paths = ['/dev/shm']").runScript(script)
		assert.Equal(t, unwatched, watched)
		seen := len(n.events(id, "connect", "write", "exec"))
		for _, r := range n.events(id, "dropped") {
			seen += r.Dropped
		}
		assert.GreaterOrEqual(t, seen, 2*calls+2*lines)
	})
}

// requireSeenOrFailed runs a command that a kill rule is for. It returns whether the rule was what stopped it.
func (n *node) requireSeenOrFailed(command string, opts ...oci.SpecOpts) bool {
	n.Helper()
	const failed = 42
	id, got := n.runScript(fmt.Sprintf("(%s) || exit %d\nsleep %d", command, failed, count(5, 60)), opts...)
	if reason := n.exitRecord(id).Reason; strings.HasPrefix(reason, "killed by the rule 'mine'") {
		return true
	}
	assert.Equal(n, failed, got.code, "%s worked, and set off no rule: %s", command, got.stderr)
	return false
}

func TestMonitorSeesACallHoweverItIsMade(t *testing.T) {
	const rules = `monitor.rules = [
		{ name = 'mine', action = 'kill', event = 'write', path = '/etc/*' },
		{ name = 'mine', action = 'kill', event = 'connect', address = '127.0.0.1:9' },
		{ name = 'mine', action = 'kill', event = 'exec', program = 'true', args = '*push*' }]`
	const deep = "for i in $(seq 25); do d=$(printf %0200d 0); mkdir $d && cd -P $d; done; "
	cases := []struct {
		command string
		// slow cases are left out under emulation, and mayFail lists where the call fails in place of being seen.
		slow    bool
		mayFail string
	}{
		{command: "echo >/proc/self/root/etc/file"},
		{command: "/probe call open-trunc /etc/passwd"},
		{command: "/probe call fast-open 127.0.0.1:9", mayFail: "gvisor, runc without eBPF"},
		{command: "/probe call write-only /etc/passwd", mayFail: "gvisor, runc without eBPF"},
		{command: "echo >/proc/1/task/1/root/etc/file", slow: true},
		{command: "cd /etc; echo >/proc/self/cwd/file", slow: true},
		{command: "exec 3</etc/passwd; echo >/proc/self/fd/3", slow: true},
		{command: "ln -s /etc /root/link; echo >/root/link/file", slow: true},
		{command: "/probe call open-create /etc/file", slow: true},
		{command: "/probe call openat2 /etc/passwd", slow: true, mayFail: "gvisor"},
		{command: `echo >"/etc/$(printf '\377')"`, slow: true},
		{command: "cd /etc; " + deep + "echo >file", slow: true, mayFail: "gvisor"},
		{command: `/bin/true "$(printf '\377')" push`, slow: true},
		{command: `ODD=$(printf '\377') /bin/true push`, slow: true},
		{command: "a=$(printf %0100000d 0); /bin/true $a $a $a push", slow: true},
		{command: "a=$(printf %0100000d 0); /bin/true $a $a $a $a $a $a $a push", slow: true},
	}
	onEachMonitor(t, rules, func(t *testing.T, n *node) {
		for _, c := range cases {
			if c.slow && testing.Short() {
				continue
			}
			monitor := strings.ReplaceAll(filepath.Base(t.Name()), "_", " ")
			seen := n.requireSeenOrFailed(c.command)
			assert.True(t, seen || slices.Contains(strings.Split(c.mayFail, ", "), monitor), "%s failed", c.command)
		}
		if n.backend != "gvisor" && !testing.Short() {
			assert.True(t, n.requireSeenOrFailed("/probe call truncate /etc/passwd"))
		}

		id, got := n.runScript(`cat /etc/passwd >/proc/self/root/root/copy; ln -s /root /link; echo >/link/file; echo >/dev/stderr
			exec 3>/root/file; exec 3</etc/passwd; exec 3<&-; /probe call open-trunc /root/file
			a=$(printf %0100000d 0); /bin/true $a pull; /probe tcp 127.0.0.1:10 2>/dev/null
			/bin/echo "$(printf '\377')" push $a $a $a >/dev/null; sleep 0.2`)
		assert.Equal(t, result{stderr: "\n"}, got, "near misses set off no rule: %s", n.exitRecord(id).Reason)
	})
}

func TestMonitorSeesACallThatAProfileLeavesToATracer(t *testing.T) {
	traceOpenat2 := edit(func(s *specs.Spec) {
		s.Linux.Seccomp = &specs.LinuxSeccomp{
			DefaultAction: specs.ActAllow,
			Syscalls:      []specs.LinuxSyscall{{Names: []string{"openat2"}, Action: specs.ActTrace}},
		}
	})
	const profile = "waive = ['harden.seccomp']\nmonitor.rules = [{ name = 'mine', action = 'kill', event = 'write', path = '/etc/*' }]"
	onEachMonitor(t, profile, func(t *testing.T, n *node) {
		if n.backend == "gvisor" {
			t.Skip("runsc ignores a spec's seccomp profile")
		}
		n.requireSeenOrFailed("/probe call traced 'call openat2 /etc/passwd'", traceOpenat2)
	})
}

func TestMonitorLetsARuleSeeThroughAFlood(t *testing.T) {
	const profile = `monitor = { events = ['write'], rules = [{ name = 'mine', action = 'kill', event = 'write', path = '/etc/*' }] }`
	onEachMonitor(t, profile, func(t *testing.T, n *node) {
		flood := fmt.Sprintf("flood() { i=0; while [ $((i += 1)) -le %d ]; do : >>/root/file; done; }", n.manyEvents(10_000, 50))
		id, _ := n.runScript(flood + "; flood & flood & flood; wait; : >>/etc/passwd; sleep 1000")
		assert.Equal(t, "killed by the rule 'mine': write /etc/passwd", n.exitRecord(id).Reason)
	})
}

// cpuTime returns what a process has used, without its children.
func cpuTime(t *testing.T, pid int) time.Duration {
	_, rest, _ := strings.Cut(read(fmt.Sprintf("/proc/%d/stat", pid)), ") ")
	fields := strings.Fields(rest)
	require.Greater(t, len(fields), 12)
	const tick = 10 * time.Millisecond
	return time.Duration(must(strconv.Atoi(fields[11]))+must(strconv.Atoi(fields[12]))) * tick
}

// This holds a limit, and measures no speed: a slower machine only makes it easier to pass.
func TestMonitorCostsTheShimNoMoreThanTheSandboxsLimit(t *testing.T) {
	const cpus = 0.1
	onEachMonitor(t, fmt.Sprintf("limits.cpus = %v\n%s\nmonitor.paths = ['/dev/shm']", cpus, watchEverything), func(t *testing.T, n *node) {
		if n.backend == "firecracker" {
			t.Skip("under emulation, a VM does not boot with a tenth of a CPU")
		}
		b := n.define(newID(), "echo ready; exec sleep 1000", withProbe(t, "/probe")).start(nil)
		b.await("ready")
		for _, load := range []string{"deep-opens", "bad-execs"} {
			began, before := time.Now(), cpuTime(t, b.shimPid())
			require.Equal(t, result{}, b.exec("/probe call "+load+" 3"))
			used, elapsed := cpuTime(t, b.shimPid())-before, time.Since(began)
			t.Logf("%s: the shim used %.3f CPUs", load, used.Seconds()/elapsed.Seconds())
			// The shim may save up a second of its budget, and starting the exec is not charged to that.
			assert.Less(t, used.Seconds(), cpus*(elapsed.Seconds()+2), load)
		}
	})
}

func TestMonitorWatchesMoreContainersThanAHookTakesPrograms(t *testing.T) {
	needBackend(t, "runc")
	n := newNode(t, sharedDaemon(t), "default").withProfile("runc", "monitor.events = ['exec']")
	n.needEBPF(t)
	var boxes []*box
	for range count(40, 3) {
		boxes = append(boxes, n.define(newID(), "exec sleep 1000").start(nil))
	}
	// The programs outlive the shim that loaded them.
	boxes[0].killShim()
	boxes = append(boxes[1:], n.define(newID(), "exec sleep 1000").start(nil))
	for _, b := range []*box{boxes[0], boxes[len(boxes)-2], boxes[len(boxes)-1]} {
		assert.NotContains(t, read(b.bundle()+"/config.json"), "NOTIFY")
		b.exec("/bin/echo " + b.ID() + "; exit")
		eventually(t, "the exec's event", func() bool {
			events := n.events(b.ID(), "exec")
			return len(events) > 0 && slices.Equal(events[len(events)-1].Args, []string{"/bin/echo", b.ID()})
		})
	}
	assert.Len(t, n.events(boxes[1].ID(), "exec"), 2, "a neighbour has its own sh and sleep, and nothing else")
}

func TestMonitorCountsWhatAFullDiskRefuses(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		disk := t.TempDir()
		require.NoError(t, unix.Mount("disk", disk, "tmpfs", 0, "size=64k"))
		defer func() { require.NoError(t, unix.Unmount(disk, unix.MNT_DETACH)) }()
		n.withProfile(n.backend, "monitor.events = ['write']")
		write(t, n.policy, strings.Replace(read(n.policy), n.auditLog, disk+"/audit.jsonl", 1))
		n.auditLog = disk + "/audit.jsonl"

		writes := count(3000, 100)
		b := n.define(newID(), fmt.Sprintf("trap 'for i in $(seq %d); do : >>/root/file; done; exit' TERM; %s", writes, forever)).start(nil)
		b.await("ready")
		require.ErrorIs(t, os.WriteFile(disk+"/filler", make([]byte, mib), 0o600), unix.ENOSPC)
		b.signal(unix.SIGTERM)
		b.finish()

		missing := writes - len(n.events(b.ID(), "write"))
		require.Positive(t, missing)
		// A count is shorter than an event, and may still have fitted.
		for _, r := range n.events(b.ID(), "dropped") {
			missing -= r.Dropped
		}
		counted := fmt.Sprintf(`\"dropped\":%d`, missing)
		within(t, 20*time.Second, counted+" in containerd's log", func() bool {
			return missing == 0 || strings.Contains(read(n.log()), counted)
		})
	})
}

func TestMonitorSaysWhatAKernelWithoutEBPFLoses(t *testing.T) {
	needBackend(t, "runc")
	n := newNode(t, sharedDaemon(t), "default").withProfile("runc", watchEverything)
	doctor := func() string { return command(nil, "bulkhead", "doctor", "--policy", n.policy).stdout }
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err == nil {
		assert.NotContains(t, doctor(), "EINTR")
	}
	t.Run("without BTF", func(t *testing.T) {
		hideBTF(t)
		assert.Contains(t, doctor(), "a signal can make a watched call fail with EINTR")
	})
}
