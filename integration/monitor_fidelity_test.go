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

const (
	monitorEverything = "monitor.events = ['exec', 'connect', 'write']"
	killOnWriteToEtc  = "monitor.rules = [{ name = 'mine', action = 'kill', event = 'write', path = '/etc/*' }]"
)

// hideBTF makes the kernel look like one that cannot run bulkhead's eBPF programs, until the test ends.
func hideBTF(t *testing.T) {
	const dir = "/sys/kernel/btf"
	if _, err := os.Stat(dir); err != nil {
		return
	}
	require.NoError(t, unix.Mount("none", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

// onEachMonitor runs a subtest on each backend, and once more on runc with seccomp user notification in place of eBPF.
func onEachMonitor(t *testing.T, settings string, test func(t *testing.T, h *host)) {
	onEachBackend(t, settings, test)
	t.Run("runc without eBPF", func(t *testing.T) {
		needBackend(t, "runc")
		hideBTF(t)
		test(t, newHost(t, sharedDaemon(t), "default").withProfile("runc", settings))
	})
}

// needEBPF skips a test of what seccomp user notification cannot report.
func (h *host) needEBPF(t *testing.T) {
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err != nil && h.backend == "runc" {
		t.Skip("this kernel has no BTF, so runc is monitored with seccomp notifications")
	}
}

// manyEvents is like scaled, but a fifth as many on gVisor, where each event takes many times as long.
func (h *host) manyEvents(full, reduced int) int {
	if h.backend == "gvisor" {
		full /= 5
	}
	return scaled(full, reduced)
}

func TestMonitorChangesNoResult(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		h.needEBPF(t)
		calls := h.manyEvents(20_000, 100)
		lines := h.manyEvents(500, 20)
		script := fmt.Sprintf(`/probe call signals %d
			for i in $(seq %d); do /bin/true & echo $i >>/dev/shm/out; done; wait; wc -l </dev/shm/out`, calls, lines)
		_, unwatched := h.runScript(script)
		require.Equal(t, result{
			stdout: fmt.Sprintf("map[connect:<nil>:%d open:<nil>:%[1]d]\n%d\n", calls, lines),
		}, unwatched)

		id, watched := h.withProfile(h.backend, monitorEverything+"\nmonitor.paths = ['/dev/shm']").runScript(script)
		assert.Equal(t, unwatched, watched)
		seen := len(h.auditEvents(id, "connect", "write", "exec"))
		for _, r := range h.auditEvents(id, "dropped") {
			seen += r.Dropped
		}
		assert.GreaterOrEqual(t, seen, 2*calls+2*lines)
	})
}

// requireSeenOrFailed runs a command that a kill rule matches, and requires that it is killed or fails by itself.
// It reports whether the rule killed it.
func (h *host) requireSeenOrFailed(command string, opts ...oci.SpecOpts) bool {
	h.Helper()
	const failed = 42
	id, got := h.runScript(fmt.Sprintf("(%s) || exit %d\nsleep %d", command, failed, scaled(5, 60)), opts...)
	if reason := h.exitRecord(id).Reason; strings.HasPrefix(reason, "killed by the rule 'mine'") {
		return true
	}
	assert.Equal(h, failed, got.code, "%s worked, and set off no rule: %s", command, got.stderr)
	return false
}

func TestMonitorSeesACallHoweverItIsMade(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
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
	onEachMonitor(t, rules, func(t *testing.T, h *host) {
		for _, tc := range cases {
			if tc.slow && testing.Short() {
				continue
			}
			monitor := strings.ReplaceAll(filepath.Base(t.Name()), "_", " ")
			seen := h.requireSeenOrFailed(tc.command)
			assert.True(t, seen || slices.Contains(strings.Split(tc.mayFail, ", "), monitor), "%s failed", tc.command)
		}
		if h.backend != "gvisor" && !testing.Short() {
			assert.True(t, h.requireSeenOrFailed("/probe call truncate /etc/passwd"))
		}

		id, got := h.runScript(`cat /etc/passwd >/proc/self/root/root/copy; ln -s /root /link; echo >/link/file
			echo >/dev/stderr
			exec 3>/root/file; exec 3</etc/passwd; exec 3<&-; /probe call open-trunc /root/file
			a=$(printf %0100000d 0); /bin/true $a pull; /probe tcp 127.0.0.1:10 2>/dev/null
			/bin/echo "$(printf '\377')" push $a $a $a >/dev/null; sleep 0.2`)
		assert.Equal(t, result{stderr: "\n"}, got, "near misses set off no rule: %s", h.exitRecord(id).Reason)
	})
}

func TestMonitorSeesACallThatAProfileLeavesToATracer(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	traceOpenat2 := editSpec(func(s *specs.Spec) {
		s.Linux.Seccomp = &specs.LinuxSeccomp{
			DefaultAction: specs.ActAllow,
			Syscalls:      []specs.LinuxSyscall{{Names: []string{"openat2"}, Action: specs.ActTrace}},
		}
	})
	const profile = "waive = ['harden.seccomp']\n" + killOnWriteToEtc
	onEachMonitor(t, profile, func(t *testing.T, h *host) {
		if h.backend == "gvisor" {
			t.Skip("runsc ignores a spec's seccomp profile")
		}
		h.requireSeenOrFailed("/probe call traced 'call openat2 /etc/passwd'", traceOpenat2)
	})
}

func TestMonitorLetsARuleSeeThroughAFlood(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	const profile = "monitor.events = ['write']\n" + killOnWriteToEtc
	onEachMonitor(t, profile, func(t *testing.T, h *host) {
		flood := fmt.Sprintf("flood() { i=0; while [ $((i += 1)) -le %d ]; do : >>/root/file; done; }",
			h.manyEvents(10_000, 50))
		// The shell itself only waits. Without eBPF, a child's SIGCHLD would make an open of its own fail with EINTR.
		id, got := h.runScript(flood + "; flood & flood & flood & wait; : >>/etc/passwd; sleep 1000")
		assert.Equal(t, "killed by the rule 'mine': write /etc/passwd", h.exitRecord(id).Reason, got)
	})
}

// cpuTime returns what a process has used, without its children.
func cpuTime(t *testing.T, pid int) time.Duration {
	_, rest, _ := strings.Cut(readFile(fmt.Sprintf("/proc/%d/stat", pid)), ") ")
	fields := strings.Fields(rest)
	require.Greater(t, len(fields), 12)
	const tick = 10 * time.Millisecond
	return time.Duration(must(strconv.Atoi(fields[11]))+must(strconv.Atoi(fields[12]))) * tick
}

// This checks a limit, and measures no speed: a slower machine only makes it easier to pass.
func TestMonitorCostsTheShimNoMoreThanTheSandboxsLimit(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	const cpus = 0.1
	onEachMonitor(t, fmt.Sprintf("limits.cpus = %v\n%s\nmonitor.paths = ['/dev/shm']", cpus, monitorEverything),
		func(t *testing.T, h *host) {
			if h.backend == "firecracker" {
				t.Skip("under emulation, a VM does not boot with a tenth of a CPU")
			}
			c := h.newContainer(newID(), "echo ready; exec sleep 1000", withProbe(t, "/probe")).start(nil)
			c.awaitOutput("ready")
			for _, load := range []string{"deep-opens", "bad-execs"} {
				began := time.Now()
				before := cpuTime(t, c.shimPid())
				require.Equal(t, result{}, c.exec("/probe call "+load+" 3"))
				used := cpuTime(t, c.shimPid()) - before
				elapsed := time.Since(began)
				t.Logf("%s: the shim used %.3f CPUs", load, used.Seconds()/elapsed.Seconds())
				// The shim may save up a second of its budget, and starting the exec is not charged to that.
				assert.Less(t, used.Seconds(), cpus*(elapsed.Seconds()+2), load)
			}
		})
}

func TestMonitorWatchesMoreContainersThanTheBPFAttachLimit(t *testing.T) {
	slowUnderEmulation(t)
	needBackend(t, "runc")
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", "monitor.events = ['exec']")
	h.needEBPF(t)
	var containers []*container
	for range scaled(40, 3) {
		containers = append(containers, h.newContainer(newID(), "exec sleep 1000").start(nil))
	}
	// The programs outlive the shim that loaded them.
	containers[0].killShim()
	containers = append(containers[1:], h.newContainer(newID(), "exec sleep 1000").start(nil))
	for _, c := range []*container{containers[0], containers[len(containers)-2], containers[len(containers)-1]} {
		assert.NotContains(t, readFile(c.bundle()+"/config.json"), "NOTIFY")
		c.exec("/bin/echo " + c.ID() + "; exit")
		eventually(t, "the exec's event", func() bool {
			events := h.auditEvents(c.ID(), "exec")
			return len(events) > 0 && slices.Equal(events[len(events)-1].Args, []string{"/bin/echo", c.ID()})
		})
	}
	assert.Len(t, h.auditEvents(containers[1].ID(), "exec"), 2, "a neighbour has its own sh and sleep, and nothing else")
}

func TestMonitorCountsWhatAFullDiskRefuses(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		disk := t.TempDir()
		require.NoError(t, unix.Mount("disk", disk, "tmpfs", 0, "size=64k"))
		defer func() { require.NoError(t, unix.Unmount(disk, unix.MNT_DETACH)) }()
		h.withProfile(h.backend, "monitor.events = ['write']")
		h.moveAuditLog(disk)

		writes := scaled(3000, 100)
		c := h.newContainer(newID(),
			fmt.Sprintf("trap 'for i in $(seq %d); do : >>/root/file; done; exit' TERM; %s", writes, runForever)).start(nil)
		c.awaitOutput("ready")
		require.ErrorIs(t, os.WriteFile(disk+"/filler", make([]byte, mib), 0o600), unix.ENOSPC)
		c.signal(unix.SIGTERM)
		c.finish()

		missing := writes - len(h.auditEvents(c.ID(), "write"))
		require.Positive(t, missing)
		// A count is shorter than an event, and may still have fitted.
		for _, r := range h.auditEvents(c.ID(), "dropped") {
			missing -= r.Dropped
		}
		counted := fmt.Sprintf(`\"dropped\":%d`, missing)
		eventuallyWithin(t, 20*time.Second, counted+" in containerd's log", func() bool {
			return missing == 0 || strings.Contains(readFile(h.log()), counted)
		})
	})
}

func TestMonitorSaysWhatAKernelWithoutEBPFLoses(t *testing.T) {
	slowUnderEmulation(t)
	needBackend(t, "runc")
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", monitorEverything)
	doctor := func() string { return bulkhead("doctor", "--policy", h.policy).stdout }
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err == nil {
		assert.NotContains(t, doctor(), "EINTR")
	}
	t.Run("without BTF", func(t *testing.T) {
		hideBTF(t)
		assert.Contains(t, doctor(), "a signal can make a watched call fail with EINTR")
	})
}
