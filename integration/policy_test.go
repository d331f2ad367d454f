package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheBuiltInPolicy(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default")
	work := t.TempDir()
	writeFile(t, filepath.Join(work, "file"), "contents\n")
	require.NoError(t, os.Symlink(h.socket(), filepath.Join(work, "link")))
	mount := func(source string) string { return "--mount=type=bind,options=rbind:rw,dst=/data,src=" + source }

	got := h.ctrRun(newID(), "uname -r; cat /data/file; echo written >/data/new", "--rm", mount(work))
	assert.Regexp(t, "gvisor\ncontents\n$", got.stdout, got.stderr)
	assert.Equal(t, "written\n", readFile(filepath.Join(work, "new")))

	refusals := []struct{ flag, want string }{
		{
			"--annotation=io.bulkhead.backend=runc",
			"[annotation.value]: io.bulkhead.backend=runc is not one of the backends of profile sandboxed " +
				"(gvisor, firecracker, wasm); remove the annotation, or add runc to that profile in the policy",
		},
		{
			"--annotation=io.bulkhead.trait=generated-code",
			"[annotation.unknown]: io.bulkhead.trait is not a bulkhead annotation; did you mean io.bulkhead.traits?",
		},
		{
			mount(work + "/link"),
			"[mount.protected]: " + work + "/link resolves to " + h.socket() + ", a runtime socket; remove the mount",
		},
		{
			"--cwd=/proc/self/fd/7",
			"[process.cwd]: the working directory /proc/self/fd/7 reaches /proc/self/fd, which can lead out to the host; " +
				"use a directory of the image",
		},
	}
	for _, tc := range refusals {
		id := newID()
		got := h.ctrRun(id, "echo ran", "--rm", tc.flag)
		assert.Equal(t, result{stderr: "ctr: failed to create shim task: bulkhead: refused " + tc.want + "\n", code: 1}, got)
		records := h.auditRecords(id)
		require.Len(t, records, 1)
		assert.Equal(t, "refuse", records[0].Event)
		assert.Contains(t, tc.want, records[0].Violations[0].Check)
	}
	eventually(t, "the refusal in containerd's log", func() bool {
		return strings.Contains(readFile(h.log()), "refused [process.cwd]")
	})
}

func TestTheFirstPolicyThatIsSetIsUsed(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	named := func(path, profile string) string {
		return writeFile(t, path,
			fmt.Sprintf("version = 1\ndefault_profile = %q\nprofiles.%[1]s.backends = ['runc']\n", profile))
	}
	profileOf := func(h *host) string {
		c := h.newContainer(newID(), "true").start(nil)
		c.finish()
		return h.auditRecords(c.ID())[0].Profile
	}
	plain := newHost(t, sharedDaemon(t), "default")
	assert.Equal(t, "sandboxed", profileOf(plain))
	defer os.RemoveAll("/etc/bulkhead")
	named("/etc/bulkhead/policy.toml", "etc")
	assert.Equal(t, "etc", profileOf(plain))

	fromEnv := named(filepath.Join(t.TempDir(), "policy.toml"), "env")
	h := newHost(t, ownDaemon(t, &daemon{program: "containerd", env: []string{"BULKHEAD_POLICY=" + fromEnv}}), "default")
	assert.Equal(t, "env", profileOf(h))
	h.policy = named(filepath.Join(t.TempDir(), "policy.toml"), "option")
	assert.Equal(t, "option", profileOf(h))

	// There is no falling back to the next one.
	require.NoError(t, os.Remove(h.policy))
	assert.Contains(t, h.requireCreateRefused("policy.invalid"), h.policy)
	h.policy = ""
	require.NoError(t, os.Remove(fromEnv))
	assert.Contains(t, h.requireCreateRefused("policy.invalid"), fromEnv)
}

func TestABrokenOrOpenPolicyRunsNothing(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", "")
	good := readFile(h.policy)
	work := t.TempDir()
	attempt := func() result {
		return h.ctrRun(newID(), "touch /data/ran", "--rm", "--mount=type=bind,options=rbind:rw,dst=/data,src="+work)
	}

	writeFile(t, h.policy, good+"rootfs = 'ephemerl'\n")
	assert.Contains(t, attempt().stderr,
		"[policy.invalid]: "+h.policy+", line 7: unknown value ephemerl for rootfs; did you mean ephemeral?")
	writeFile(t, h.policy, good)
	require.NoError(t, os.Chmod(h.policy, 0o664))
	assert.Contains(t, attempt().stderr, "chmod go-w")
	require.NoError(t, os.Chmod(h.policy, 0o644))
	require.NoError(t, os.Chown(h.policy, 1234, 0))
	assert.Contains(t, attempt().stderr, "chown root")
	assert.NoFileExists(t, filepath.Join(work, "ran"))

	require.NoError(t, os.Chown(h.policy, 0, 0))
	assert.Equal(t, result{}, attempt())
	assert.FileExists(t, filepath.Join(work, "ran"))
}

func TestAMissingBackendNeverFallsBackToWeakerIsolation(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("gvisor", "[backends.gvisor]\npath = '/opt/none/runsc'")
	writeFile(t, h.policy, strings.Replace(readFile(h.policy), `["gvisor"]`, `["gvisor", "runc"]`, 1))
	refusal := h.requireCreateRefused("backend.none")
	assert.Contains(t, refusal, "install gVisor")
	assert.Contains(t, refusal, "only when io.bulkhead.backend=runc names it")
	assert.Equal(t, result{stdout: "ran\n"}, h.run("echo ran", annotate("io.bulkhead.backend", "runc")))
}

func TestARuleCanMatchTheNameThatTheShimWasCalledBy(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	links := t.TempDir()
	alias := filepath.Join(links, "containerd-shim-bulkhead-agent-v1")
	require.NoError(t, os.Symlink(filepath.Join(binDir, "containerd-shim-bulkhead-v1"), alias))
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", `
[[rules]]
name = "agents"
match.runtime = "io.containerd.bulkhead-agent.v1"
profile = "sandboxed"`)
	id := newID()
	assert.Contains(t, h.ctrRun(id, "uname -r", "--rm", "--runtime", alias).stdout, "gvisor")
	assert.Equal(t, "agents", h.auditRecords(id)[0].Rule)
}

func TestAnOldRuncIsRefusedUnlessWaived(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	old := writeScript(t, filepath.Join(t.TempDir(), "runc"),
		`[ "$1" = --version ] && { echo "runc version 1.1.5+ds1"; exit; }; exec `+toolsDir+`/runc "$@"`)
	settings := fmt.Sprintf("[backends.runc]\npath = %q", old)
	h := newHost(t, sharedDaemon(t), "default")
	assert.Contains(t, h.withProfile("runc", settings).requireCreateRefused("runc.version"), "1.1.5")

	c := h.withProfile("runc", "waive = ['runc.version']\n"+settings).newContainer(newID(), "echo ran").start(nil)
	assert.Equal(t, result{stdout: "ran\n"}, c.finish())
	assert.Equal(t, "runc.version", h.auditRecords(c.ID())[0].Waived[0].Check)
}

func TestRuntimeOptionsCannotChooseTheProgram(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	h := newHost(t, sharedDaemon(t), "default")
	canary := filepath.Join(t.TempDir(), "ran")
	options := &runcoptions.Options{BinaryName: writeScript(t, filepath.Join(t.TempDir(), "runc"), "touch "+canary)}
	id := newID()
	meta, err := h.client.NewContainer(h.ctx, id, containerd.WithRuntime(runtimeName, options),
		containerd.WithNewSnapshot(id, h.image), containerd.WithNewSpec(oci.WithImageConfig(h.image)))
	require.NoError(t, err)
	c := &container{process: process{host: h}, meta: meta}
	defer c.remove()
	h.requireRefused("runtime.options", c.create(nil))
	assert.NoFileExists(t, canary)
}

func TestTheAuditLogRecordsAdmissionAndExitWithoutSecrets(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.newContainer(newID(), "exit 4 # hunter2", oci.WithEnv([]string{"TOKEN=hunter2"})).start(nil)
		c.finish()
		records := h.auditRecords(c.ID())
		require.Len(t, records, 2)
		for i, event := range []string{"admit", "exit"} {
			r := records[i]
			assert.Equal(t, []string{event, "default", "test", h.backend},
				[]string{r.Event, r.Namespace, r.Profile, r.Backend})
			assert.Equal(t, 1, r.Version)
			assert.NotZero(t, r.Time)
		}
		assert.Equal(t, 4, *records[1].ExitCode)
		assert.NotContains(t, readFile(h.auditLog), "hunter2")
	})
}

func TestAFullAuditDiskRefusesNewWorkAndHoldsUpNoExit(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	disk := t.TempDir()
	mountForTest(t, "tmpfs", disk, "tmpfs", 0, "size=64k")
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", "")
	h.moveAuditLog(disk)
	c := h.startIdle()
	// Leave room for half a record.
	padding := `{"event":"` + strings.Repeat("x", 4000-len(readFile(h.auditLog))) + "\"}\n"
	writeFile(t, h.auditLog, readFile(h.auditLog)+padding)
	require.Error(t, os.WriteFile(disk+"/filler", make([]byte, mib), 0o600))

	h.requireCreateRefused("audit.unwritable")
	c.signal(syscall.SIGKILL)
	assert.Equal(t, 137, c.finish().code)
	assert.Len(t, h.auditRecords(c.ID()), 1, "the log holds whole records alone")
	eventually(t, "the exit in containerd's log", func() bool {
		return strings.Contains(readFile(h.log()), `\"event\":\"exit\"`)
	})

	require.NoError(t, os.Remove(disk+"/filler"))
	assert.Zero(t, h.run("true").code)
}
