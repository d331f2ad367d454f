package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// appendToLog adds text to a log as a shim does.
func appendToLog(t testing.TB, path, text string) {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	require.NoError(t, err)
	defer f.Close()
	_, err = f.WriteString(text)
	require.NoError(t, err)
}

// blockedRecord is the line for the nth host that the container web could not reach.
func blockedRecord(n int) string {
	return fmt.Sprintf(`{"version":1,"time":%q,"event":"egress","namespace":"default","id":"web",`+
		`"profile":"test","backend":"runc",`+
		`"action":"blocked","protocol":"dns","name":"host%[2]d.test","allow":["host%[2]d.test"]}`+"\n",
		time.Now().UTC().Format(time.RFC3339Nano), n)
}

// backgroundCLI is a bulkhead command that is still running.
type backgroundCLI struct {
	*exec.Cmd
	stdout, stderr syncBuffer
	ended          chan struct{}
}

// startCLI collects the command's output, unless stdout is given.
func startCLI(t *testing.T, stdout *os.File, args ...string) *backgroundCLI {
	cli := &backgroundCLI{Cmd: exec.Command(filepath.Join(binDir, "bulkhead"), args...), ended: make(chan struct{})}
	cli.Stdout = &cli.stdout
	cli.Stderr = &cli.stderr
	cli.WaitDelay = time.Second
	if stdout != nil {
		cli.Stdout = stdout
	}
	require.NoError(t, cli.Start())
	go func() {
		_ = cli.Wait()
		close(cli.ended)
	}()
	t.Cleanup(func() {
		_ = cli.Process.Kill()
		<-cli.ended
	})
	return cli
}

// endBy sends a signal, and returns how the command ended.
func (cli *backgroundCLI) endBy(t *testing.T, sig syscall.Signal) string {
	require.NoError(t, cli.Process.Signal(sig))
	return cli.end(t)
}

func (cli *backgroundCLI) end(t *testing.T) string {
	select {
	case <-cli.ended:
	case <-time.After(waitTimeout):
		require.FailNow(t, "the command is still running")
	}
	return cli.ProcessState.String()
}

// A shim of the first release takes this lock for each record, and keeps it while it is stopped.
func TestMonitorWaitsForNoLockOnTheAuditLog(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	onEachBackend(t, "monitor.events = ['write']", func(t *testing.T, h *host) {
		holder := must(os.Create(h.auditLog))
		defer holder.Close()
		require.NoError(t, unix.Flock(int(holder.Fd()), unix.LOCK_EX))
		c := h.startIdle()
		// Waiting for the lock for even a second each, these would take far longer than waitTimeout.
		const writes = 300
		require.Zero(t, c.exec(fmt.Sprintf("for i in $(seq %d); do : >/root/file; done", writes)).code)
		eventually(t, "the records", func() bool {
			return strings.Count(readFile(h.auditLog), `"path":"/root/file"`) == writes
		})
	})
}

func TestRecordsThatTheAuditDiskHadNoRoomForAreCounted(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		disk := t.TempDir()
		mountForTest(t, "tmpfs", disk, "tmpfs", 0, "size=64k")
		h.moveAuditLog(disk)
		c := h.startIdle()
		sleeper := c.startExec("exec sleep 1000", nil, nil)
		// Leave room for part of a record.
		appendToLog(t, h.auditLog, `{"event":"`+strings.Repeat("x", 4050-len(readFile(h.auditLog)))+"\"}\n")
		require.Error(t, os.WriteFile(disk+"/filler", make([]byte, mib), 0o600))

		sleeper.signal(syscall.SIGKILL)
		sleeper.finish()
		_, err := c.addExec("true", nil, nil)
		h.requireRefused("audit.unwritable", err)
		require.NoError(t, os.Remove(disk+"/filler"))
		c.remove()
		assert.Len(t, h.auditRecords(c.ID()), 3)
		assert.Contains(t, bulkhead("audit", "--file", h.auditLog, c.ID()).stdout, "2 earlier records could not be written")
	})
}

func TestNoAuditRecordIsOverItsLimit(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		long := strings.Repeat("\x01", 100_000)
		hooks := &specs.Hooks{}
		for i := range 600 {
			hooks.CreateRuntime = append(hooks.CreateRuntime, specs.Hook{Path: fmt.Sprintf("/missing/%0200d", i)})
		}
		c := h.newContainer(newID(), "", oci.WithProcessArgs(long), editSpec(func(s *specs.Spec) { s.Hooks = hooks }))
		require.ErrorContains(t, c.create(nil), "refused")
		require.Len(t, h.auditRecords(c.meta.ID()), 1)
		assert.NotEmpty(t, h.auditRecords(c.meta.ID())[0].Violations)
		assert.LessOrEqual(t, len(readFile(h.auditLog)), 64<<10)
	})
}

func TestAuditReadsAndFollowsWhatLogrotateMakes(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	if _, err := exec.LookPath("logrotate"); err != nil {
		t.Skip("logrotate is not installed")
	}
	const compressor = "compresscmd /usr/bin/%s\ncompressext .%s\n"
	for name, tc := range map[string]struct{ program, directives string }{
		"as shipped":   {"gzip", ""},
		"dateext":      {"gzip", "dateext\ndateformat -%Y%m%d-%s\n"},
		"copytruncate": {"gzip", "copytruncate\nnodelaycompress\n"},
		"extension":    {"gzip", "extension .jsonl\ncreate\n"},
		"zstd":         {"zstd", fmt.Sprintf(compressor, "zstd", "zst")},
		"xz":           {"xz", fmt.Sprintf(compressor, "xz", "xz")},
		"bzip2":        {"bzip2", fmt.Sprintf(compressor, "bzip2", "bz2")},
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := exec.LookPath(tc.program); err != nil {
				t.Skip(tc.program, "is not installed")
			}
			log := filepath.Join(t.TempDir(), "audit.jsonl")
			dir := t.TempDir()
			config := strings.NewReplacer("/var/log/bulkhead/audit.jsonl", log, "}",
				tc.directives+"}").Replace(readFile("../contrib/bulkhead.logrotate"))
			writeFile(t, dir+"/config", config)
			follower := startCLI(t, nil, "audit", "--file", log, "--follow", "--json")
			stored, records := "", 0
			add := func() {
				line := blockedRecord(records)
				appendToLog(t, log, line)
				stored += line
				records++
			}
			add()
			eventually(t, "the first record", func() bool { return follower.stdout.String() == stored })
			// The follower sleeps through all the rotations.
			require.NoError(t, follower.Process.Signal(syscall.SIGSTOP))
			for range 3 {
				add()
				add()
				got := runCommand(nil, "logrotate", "--force", "--state", dir+"/state", dir+"/config")
				require.Zero(t, got.code, got.stderr)
				if name == "dateext" {
					time.Sleep(time.Second) // The next rotation needs another timestamp in its name.
				}
			}
			assert.Equal(t, result{stdout: stored}, bulkhead("audit", "--file", log, "--json", "web"))
			assert.Equal(t, records, strings.Count(bulkhead("audit", "--file", log, "--allow-list", "web").stdout, ".test"))
			assert.Contains(t, bulkhead("audit", "--file", log, "web").stdout, "blocked dns host0.test")
			add()
			require.NoError(t, follower.Process.Signal(syscall.SIGCONT))
			eventually(t, "the last record", func() bool {
				return strings.Contains(follower.stdout.String(), fmt.Sprint("host", records-1))
			})
			assert.Equal(t, "exit status 0", follower.endBy(t, syscall.SIGINT))
			assert.Equal(t, stored, follower.stdout.String()+follower.stderr.String())
		})
	}
}

func TestAuditFindsARenamedLogAndSaysWhenNothingMatches(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	log := filepath.Join(t.TempDir(), "audit.jsonl")
	writeFile(t, log+".1", blockedRecord(1))
	writeFile(t, log, "")
	assert.Equal(t, result{stdout: "network.allow = [\n  \"host1.test\",\n]\n"},
		bulkhead("audit", "--file", log, "--allow-list", "web"))
	for _, args := range [][]string{{"other"}, {"--json", "other"}, {"--allow-list", "other"}, {"--event", "exit"}} {
		got := bulkhead(append([]string{"audit", "--file", log}, args...)...)
		assert.Zero(t, got.code)
		assert.Regexp(t, "^bulkhead: no .*record.* matches in "+log, got.stderr)
	}
}

func TestASignalEndsACommandThatWaits(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	for name, sig := range map[string]syscall.Signal{
		"policy validate": syscall.SIGINT, "check --offline": syscall.SIGTERM, "check": syscall.SIGTERM,
		"audit --file": syscall.SIGTERM,
	} {
		t.Run(name, func(t *testing.T) {
			fifo := filepath.Join(t.TempDir(), "fifo")
			require.NoError(t, unix.Mkfifo(fifo, 0o600))
			input := must(os.OpenFile(fifo, os.O_RDWR, 0))
			defer input.Close()
			must(input.WriteString(" "))
			cli := startCLI(t, nil, append(strings.Fields(name), fifo)...)
			eventually(t, "the command to read", func() bool {
				return must(unix.IoctlGetInt(int(input.Fd()), unix.TIOCINQ)) == 0
			})
			assert.Contains(t, []string{
				"signal: " + sig.String(), fmt.Sprint("exit status ", 128+int(sig)),
			}, cli.endBy(t, sig))
		})
	}
	t.Run("audit --follow, whose output is not read", func(t *testing.T) {
		log := writeFile(t, filepath.Join(t.TempDir(), "audit.jsonl"), strings.Repeat(blockedRecord(1), 5000))
		output, input, err := os.Pipe()
		require.NoError(t, err)
		defer output.Close()
		defer input.Close()
		cli := startCLI(t, input, "audit", "--file", log, "--follow")
		_, err = output.Read(make([]byte, 1))
		require.NoError(t, err)
		assert.Equal(t, "exit status 0", cli.endBy(t, syscall.SIGINT))
	})
}

func TestAnInterruptedDoctorLeavesNoTrialContainer(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		cli := startCLI(t, nil, "doctor", "--policy", h.policy)
		for trials := []string(nil); len(trials) == 0; time.Sleep(time.Millisecond) {
			require.Empty(t, cli.stdout.String(), "doctor ended before its trial was seen")
			trials, _ = filepath.Glob("/run/bulkhead/bulkhead-doctor/*")
		}
		assert.Equal(t, "signal: terminated", cli.endBy(t, syscall.SIGTERM))
		assert.Empty(t, cli.stdout.String()+cli.stderr.String(), "a trial that was cut short is no finding")
		bundles, _ := filepath.Glob(os.TempDir() + "/bulkhead-doctor-*")
		assert.Empty(t, bundles)
	})
}

func TestASignalDoesNotStopInstallHalfWay(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	mountForTest(t, "tmpfs", "/etc/bulkhead", "tmpfs", 0, "") // The installer writes a policy there.
	prefix := t.TempDir()
	args := []string{"install", "--prefix", prefix, "--containerd-config", prefix + "/config.toml"}
	cli := startCLI(t, nil, args...)
	for started := []string(nil); len(started) == 0; time.Sleep(time.Millisecond) {
		require.Empty(t, cli.stderr.String())
		started, _ = filepath.Glob(prefix + "/*")
	}
	_ = cli.Process.Signal(syscall.SIGHUP) // It may have finished already.
	cli.end(t)
	assert.Contains(t, bulkhead(append(args, "--dry-run")...).stdout, "There is nothing to change.")
}

func TestNoCommandPrintsACharacterThatATerminalActsOn(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	const odd = "x\u009b2J\u202e\x7f\U000e0041"
	dir := t.TempDir()
	stored := `{"version":1,"time":"2026-12-25T08:00:00Z","event":"exec","id":"web","pid":1,` +
		`"program":"/bin/echo","args":["echo","` + odd + `"]}` + "\n"
	log := writeFile(t, dir+"/audit.jsonl", stored+strings.ReplaceAll(blockedRecord(1), "host1", odd+"\x9b"))
	policy := writeFile(t, dir+"/"+odd+".toml", "version = 1\n")
	invalid := writeFile(t, dir+"/invalid"+odd, `version = 1`+"\n"+`"x\u009b\u202e" = 1`)
	spec := writeFile(t, dir+"/config.json", `{"ociVersion":"1.0.0","annotations":{"nerdctl/namespace":"`+odd+`"}}`)
	for _, args := range [][]string{
		{"audit", "--file", log}, {"audit", "--file", log, "web"}, {"audit", "--file", log, "--allow-list"},
		{"audit", "--file", log, odd},
		{"policy", "validate", policy}, {"policy", "validate", invalid}, {"policy", "validate", odd},
		{"check", "--offline", "--policy", policy, spec},
		{"doctor", "--policy", invalid, "--containerd-config", dir + "/" + odd},
		{"install", "--dry-run", "--prefix", dir + "/" + odd, "--containerd-config", dir + "/config.toml"},
	} {
		for _, format := range []string{"--json=false", "--json"} {
			got := bulkhead(append(args, format)...)
			assert.NotEmpty(t, got.stdout+got.stderr)
			assert.NotRegexp(t, `[^\n\t -~\x{fffd}]`, got.stdout+got.stderr, "%q %s", args, format)
		}
	}
	assert.JSONEq(t, stored, bulkhead("audit", "--file", log, "--json", "--event", "exec").stdout)
}

func TestMonitorRedactsCredentialsAndEscapesArguments(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	const profile = `monitor.events = ['exec', 'write']
		monitor.rules = [{ name = 'mine', event = 'write', path = '/etc/*', action = 'kill' }]`
	onEachBackend(t, profile, func(t *testing.T, h *host) {
		var env []string
		for i := range 1100 {
			env = append(env, fmt.Sprintf("V%d=value-%d", i, i))
		}
		env = append(env, "LAST=canary-last", "FILLER=aaaaaa", "OVERLAP=[redacted]", "PART=redacted", "END=dacted]")
		id, got := h.runScript(`echo canary-file >/root/key
			/bin/true "$LAST" -H "Authorization: Bearer $(cat /root/key)" "$FILLER" `+"'\u009b\u202e'"+`
			/bin/true "$(printf %2025s)" "$LAST"
			: >/etc/ghp_canary012345678901234567890123456789; sleep 1000`, oci.WithEnv(env))
		assert.Equal(t, 137, got.code)
		var args [][]string
		for _, r := range h.auditEvents(id, "exec") {
			args = append(args, r.Args)
		}
		assert.Contains(t, args, []string{
			"/bin/true", "[redacted]", "-H", "Authorization: Bearer [redacted]", "[redacted]", "\u009b\u202e",
		})
		assert.Equal(t, "killed by the rule 'mine': write /etc/[redacted]", h.exitRecord(id).Reason)
		assert.NotContains(t, readFile(h.auditLog), "canary")
		shown := bulkhead("audit", "--file", h.auditLog, "--json", id).stdout
		assert.Contains(t, shown, `"\u009b\u202e"`)
		for line := range strings.Lines(shown) {
			assert.True(t, json.Valid([]byte(line)), line)
		}
	})
}
