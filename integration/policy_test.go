package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheBuiltInPolicy(t *testing.T) {
	n := newNode(t, sharedDaemon(t), "default")
	work := t.TempDir()
	write(t, filepath.Join(work, "file"), "contents\n")
	require.NoError(t, os.Symlink(n.socket(), filepath.Join(work, "link")))
	mount := func(source string) string { return "--mount=type=bind,options=rbind:rw,dst=/data,src=" + source }

	got := n.ctrRun(newID(), "uname -r; cat /data/file; echo written >/data/new", "--rm", mount(work))
	assert.Regexp(t, "gvisor\ncontents\n$", got.stdout, got.stderr)
	assert.Equal(t, "written\n", read(filepath.Join(work, "new")))

	for flag, want := range map[string]string{
		"--annotation=io.bulkhead.backend=runc": "[annotation.value]: io.bulkhead.backend=runc is not one of the backends of profile sandboxed (gvisor, firecracker, wasm); " +
			"remove the annotation, or add runc to that profile in the policy",
		"--annotation=io.bulkhead.trait=generated-code": "[annotation.unknown]: io.bulkhead.trait is not a bulkhead annotation; did you mean io.bulkhead.traits?",
		mount(work + "/link"):                           fmt.Sprintf("[mount.protected]: %s/link resolves to %s, a runtime socket; mount a narrower path", work, n.socket()),
		"--cwd=/proc/self/fd/7": "[process.cwd]: the working directory /proc/self/fd/7 reaches /proc/self/fd, which can lead out to the node; " +
			"use a folder of the image",
	} {
		id := newID()
		assert.Equal(t, result{stderr: "ctr: failed to create shim task: bulkhead: refused " + want + "\n", code: 1}, n.ctrRun(id, "echo ran", "--rm", flag))
		records := n.records(id)
		require.Len(t, records, 1)
		assert.Equal(t, "refuse", records[0].Event)
		assert.Contains(t, want, records[0].Violations[0].Check)
	}
	eventually(t, "the refusal in containerd's log", func() bool { return strings.Contains(read(n.log()), "refused [process.cwd]") })
}

func TestTheFirstPolicyThatIsSetIsUsed(t *testing.T) {
	named := func(path, profile string) string {
		return write(t, path, fmt.Sprintf("version = 1\ndefault_profile = %q\nprofiles.%[1]s.backends = ['runc']\n", profile))
	}
	profileOf := func(n *node) string {
		b := n.define(newID(), "true").start(nil)
		b.finish()
		return n.records(b.ID())[0].Profile
	}
	plain := newNode(t, sharedDaemon(t), "default")
	assert.Equal(t, "sandboxed", profileOf(plain))
	defer os.RemoveAll("/etc/bulkhead")
	named("/etc/bulkhead/policy.toml", "etc")
	assert.Equal(t, "etc", profileOf(plain))

	fromEnv := named(filepath.Join(t.TempDir(), "policy.toml"), "env")
	n := newNode(t, ownDaemon(t, &daemon{program: "containerd", env: []string{"BULKHEAD_POLICY=" + fromEnv}}), "default")
	assert.Equal(t, "env", profileOf(n))
	n.policy = named(filepath.Join(t.TempDir(), "policy.toml"), "option")
	assert.Equal(t, "option", profileOf(n))

	// There is no falling back to the next one.
	require.NoError(t, os.Remove(n.policy))
	assert.Contains(t, n.refusal("policy.invalid"), n.policy)
	n.policy = ""
	require.NoError(t, os.Remove(fromEnv))
	assert.Contains(t, n.refusal("policy.invalid"), fromEnv)
}

func TestABrokenOrOpenPolicyRunsNothing(t *testing.T) {
	n := newNode(t, sharedDaemon(t), "default").withProfile("runc", "")
	good, work := read(n.policy), t.TempDir()
	attempt := func() result {
		return n.ctrRun(newID(), "touch /data/ran", "--rm", "--mount=type=bind,options=rbind:rw,dst=/data,src="+work)
	}

	write(t, n.policy, good+"rootfs = 'ephemerl'\n")
	assert.Contains(t, attempt().stderr, "[policy.invalid]: "+n.policy+", line 7: unknown value ephemerl for rootfs; did you mean ephemeral?")
	write(t, n.policy, good)
	require.NoError(t, os.Chmod(n.policy, 0o664))
	assert.Contains(t, attempt().stderr, "chmod go-w")
	require.NoError(t, os.Chmod(n.policy, 0o644))
	require.NoError(t, os.Chown(n.policy, 1234, 0))
	assert.Contains(t, attempt().stderr, "chown root")
	assert.NoFileExists(t, filepath.Join(work, "ran"))

	require.NoError(t, os.Chown(n.policy, 0, 0))
	assert.Equal(t, result{}, attempt())
	assert.FileExists(t, filepath.Join(work, "ran"))
}

func TestAMissingBackendIsNeverAStepDown(t *testing.T) {
	n := newNode(t, sharedDaemon(t), "default").withProfile("gvisor", "[backends.gvisor]\npath = '/opt/none/runsc'")
	write(t, n.policy, strings.Replace(read(n.policy), `["gvisor"]`, `["gvisor", "runc"]`, 1))
	refusal := n.refusal("backend.none")
	assert.Contains(t, refusal, "install gVisor")
	assert.Contains(t, refusal, "only when io.bulkhead.backend=runc names it")
	assert.Equal(t, result{stdout: "ran\n"}, n.run("echo ran", annotate("io.bulkhead.backend", "runc")))
}

func TestARuleCanMatchTheNameThatTheShimWasCalledBy(t *testing.T) {
	links := t.TempDir()
	alias := filepath.Join(links, "containerd-shim-bulkhead-agent-v1")
	require.NoError(t, os.Symlink(filepath.Join(binDir, "containerd-shim-bulkhead-v1"), alias))
	n := newNode(t, sharedDaemon(t), "default").withProfile("runc", `
[[rules]]
name = "agents"
match.runtime = "io.containerd.bulkhead-agent.v1"
profile = "sandboxed"`)
	id := newID()
	assert.Contains(t, n.ctrRun(id, "uname -r", "--rm", "--runtime", alias).stdout, "gvisor")
	assert.Equal(t, "agents", n.records(id)[0].Rule)
}

func TestAnOldRuncIsRefusedUnlessWaived(t *testing.T) {
	old := script(t, filepath.Join(t.TempDir(), "runc"), `[ "$1" = --version ] && { echo "runc version 1.1.5+ds1"; exit; }; exec `+toolsDir+`/runc "$@"`)
	settings := fmt.Sprintf("[backends.runc]\npath = %q", old)
	n := newNode(t, sharedDaemon(t), "default")
	assert.Contains(t, n.withProfile("runc", settings).refusal("runc.version"), "1.1.5")

	b := n.withProfile("runc", "waive = ['runc.version']\n"+settings).define(newID(), "echo ran").start(nil)
	assert.Equal(t, result{stdout: "ran\n"}, b.finish())
	assert.Equal(t, "runc.version", n.records(b.ID())[0].Waived[0].Check)
}

func TestRuntimeOptionsCannotChooseTheProgram(t *testing.T) {
	n := newNode(t, sharedDaemon(t), "default")
	canary := filepath.Join(t.TempDir(), "ran")
	options := &runcoptions.Options{BinaryName: script(t, filepath.Join(t.TempDir(), "runc"), "touch "+canary)}
	id := newID()
	c, err := n.client.NewContainer(n.ctx, id, containerd.WithRuntime(runtimeName, options),
		containerd.WithNewSnapshot(id, n.image), containerd.WithNewSpec(oci.WithImageConfig(n.image)))
	require.NoError(t, err)
	b := &box{proc: proc{n: n}, container: c}
	defer b.remove()
	n.requireRefused("runtime.options", b.create(nil))
	assert.NoFileExists(t, canary)
}

func TestTheAuditLogTellsEachContainersStoryWithoutItsSecrets(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.define(newID(), "exit 4 # hunter2", oci.WithEnv([]string{"TOKEN=hunter2"})).start(nil)
		b.finish()
		records := n.records(b.ID())
		require.Len(t, records, 2)
		for i, event := range []string{"admit", "exit"} {
			r := records[i]
			assert.Equal(t, []string{event, "default", "test", n.backend}, []string{r.Event, r.Namespace, r.Profile, r.Backend})
			assert.Equal(t, 1, r.Version)
			assert.NotZero(t, r.Time)
		}
		assert.Equal(t, 4, *records[1].ExitCode)
		assert.NotContains(t, read(n.auditLog), "hunter2")
	})
}

func TestAFullAuditDiskRefusesNewWorkAndHoldsUpNoExit(t *testing.T) {
	disk := t.TempDir()
	mountFor(t, "tmpfs", disk, "tmpfs", 0, "size=64k")
	n := newNode(t, sharedDaemon(t), "default").withProfile("runc", "")
	write(t, n.policy, strings.Replace(read(n.policy), n.auditLog, disk+"/audit.jsonl", 1))
	n.auditLog = disk + "/audit.jsonl"
	b := n.serve()
	// Leave room for half a record.
	padding := `{"event":"` + strings.Repeat("x", 4000-len(read(n.auditLog))) + "\"}\n"
	write(t, n.auditLog, read(n.auditLog)+padding)
	require.Error(t, os.WriteFile(disk+"/filler", make([]byte, mib), 0o600))

	n.refusal("audit.unwritable")
	b.signal(9)
	assert.Equal(t, 137, b.finish().code)
	assert.Len(t, n.records(b.ID()), 1, "the log holds whole records alone")
	eventually(t, "the exit in containerd's log", func() bool { return strings.Contains(read(n.log()), `\"event\":\"exit\"`) })

	require.NoError(t, os.Remove(disk+"/filler"))
	assert.Zero(t, n.run("true").code)
}
