package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// usingRunsc returns the table of a policy that names a runsc.
func usingRunsc(path string) string { return fmt.Sprintf("\n[backends.gvisor]\npath = %q\n", path) }

// copyRunsc returns the path of a copy of runsc that the test may replace.
func copyRunsc(t *testing.T) string {
	dir := t.TempDir()
	shell(t, fmt.Sprintf("cp %s/runsc %s; ln -s %[1]s/gvisor-bin %[2]s", toolsDir, dir))
	return dir + "/runsc"
}

func TestThePackagedRunscIsTheBuildThatCheckpointsNeed(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	version := strings.Fields(runCommand(nil, toolsDir+"/runsc", "--version").stdout)[2]
	assert.Contains(t, readFile("tools/runsc/go.mod"), "gvisor.dev/gvisor "+version+"\n")

	sums := must(filepath.Abs("tools/runsc/" + runtime.GOARCH + ".sha256"))
	if _, err := os.Stat(sums); err != nil {
		t.Skipf("no build is recorded for %s", runtime.GOARCH)
	}
	got := runCommand(nil, "env", "-C", toolsDir, "sha256sum", "--check", sums)
	assert.Zero(t, got.code, "%sThis runsc cannot restore the checkpoints of earlier releases. If the change is meant, "+
		"say so in docs/upgrading.md, and update %s.", got.stdout, sums)
}

// The build has compared each of these filters with the one that gVisor would compile.
func TestThePackagedRunscCompilesNoSeccompFilterAtStart(t *testing.T) {
	needBackend(t, "gvisor")
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default")
	readOnly := oci.WithRootFSReadonly()
	for name, c := range map[string]struct {
		settings string
		opts     []oci.SpecOpts
	}{
		"the defaults":      {},
		"monitoring":        {settings: monitorEverything + "\nnetwork.egress = 'none'"},
		"an ephemeral root": {settings: "rootfs = 'ephemeral'\nsetuid = true"},
		"a writable file":   {opts: []oci.SpecOpts{readOnly, bind(writeFile(t, t.TempDir()+"/file", ""), "/etc/passwd")}},
		"the host's network": {
			settings: "waive = ['namespace.host-network']",
			opts:     []oci.SpecOpts{readOnly, oci.WithHostNamespace(specs.NetworkNamespace)},
		},
	} {
		logs := t.TempDir()
		runsc := writeScript(t, logs+"/runsc", `exec runsc --debug --debug-log=`+logs+`/%COMMAND%.log "$@"`)
		require.Equal(t, result{}, h.withProfile("gvisor", c.settings+usingRunsc(runsc)).run("true", c.opts...), name)
		for _, process := range []string{"boot", "gofer"} {
			log := readFile(logs + "/" + process + ".log")
			assert.Equal(t, 1, strings.Count(log, "Loaded precompiled seccomp instructions"), "%s: %s", name, process)
			assert.Zero(t, strings.Count(log, "from scratch"), "%s: %s", name, process)
		}
	}
}

// The host checks that nothing is left, with runsc delete or without.
func TestRunscDeleteRunsOnlyIfItHasWorkToDo(t *testing.T) {
	needBackend(t, "gvisor")
	runsc := copyRunsc(t)
	hook := writeScript(t, t.TempDir()+"/hook", "true")
	settings := fmt.Sprintf("hooks.allow = [%q]\nannotations.allow = ['dev.gvisor.*']", hook)
	h := newHost(t, sharedDaemon(t), "default").withProfile("gvisor", settings+usingRunsc(runsc))

	const idle = "exec sleep 1000"
	poststop := editSpec(func(s *specs.Spec) { s.Hooks = &specs.Hooks{Poststop: []specs.Hook{{Path: hook}}} })
	otherCgroup := editSpec(func(s *specs.Spec) { s.Linux.CgroupsPath += "-other" })
	filestore := annotate("dev.gvisor.flag.overlay2", "root:self")
	cases := map[string]struct {
		container *container
		deletes   bool
	}{
		"a lone container":         {h.newContainer(newID(), idle).start(nil), false},
		"a pod":                    {h.startPod(), false},
		"a poststop hook":          {h.newContainer(newID(), idle, poststop).start(nil), true},
		"a cgroup of another name": {h.newContainer(newID(), idle, otherCgroup).start(nil), true},
		"a filestore in the root":  {h.newContainer(newID(), idle, filestore).start(nil), true},
		"the longest ID":           {h.newContainer(fmt.Sprintf("%076s", newID()), idle).start(nil), false},
	}

	calls := t.TempDir() + "/calls"
	require.NoError(t, os.Remove(runsc))
	writeScript(t, runsc, `echo "$@" >>`+calls+`; exec runsc "$@"`)
	for name, c := range cases {
		c.container.signal(syscall.SIGKILL)
		assert.Equal(t, 137, c.container.finish().code, name)
		assert.Equal(t, c.deletes, strings.Contains(readFile(calls), " delete --force "+c.container.ID()+"\n"), name)
	}
}

func TestAnUpgradeKeepsTheRunscThatCheckpointsNeed(t *testing.T) {
	h := restoringHost(t, "default", "").installPolicy()
	saved := h.saveShell()

	// The installed runsc saved the checkpoint. With one more byte, that of the next release is another build.
	release, prefix := t.TempDir(), t.TempDir()
	shell(t, fmt.Sprintf(`cd %s; mkdir -p bin lib/bulkhead/gvisor-bin; cp %s/bulkhead bin
		cp -R %s/runsc %[3]s/gvisor-bin lib/bulkhead; cp -R lib %[4]s
		for program in %[2]s/bulkhead-* %[2]s/containerd-shim-bulkhead-v1
		do touch bin/${program##*/}; done`, release, binDir, toolsDir, prefix))
	install := func() string {
		got := runCommand(nil, release+"/bin/bulkhead", "install", "--prefix", prefix,
			"--containerd-config", prefix+"/config.toml")
		require.Zero(t, got.code, got.stderr)
		return got.stdout
	}
	shell(t, "echo >>"+release+"/lib/bulkhead/runsc")
	output := install()
	kept := glob(prefix + "/lib/bulkhead/runsc-*/runsc")
	require.Len(t, kept, 1, output)
	assert.Contains(t, output, "cannot restore 1 of the checkpoints")
	assert.Contains(t, output, "set backends.gvisor.path to "+kept[0])

	upgraded := saved.on(new(*h).withProfile("gvisor", allowsRestores+usingRunsc(prefix+"/lib/bulkhead/runsc")))
	upgraded.fork().requireRestoreRefused("checkpoint.build")
	advised := saved.on(new(*h).withProfile("gvisor", allowsRestores+usingRunsc(kept[0])))
	advised.requireGoesOn(advised.fork())

	assert.Contains(t, install(), "set backends.gvisor.path to "+kept[0])

	// This is what the .deb's script finds, since dpkg has replaced the files by then.
	shell(t, "rm -r $(dirname "+kept[0]+")")
	assert.Contains(t, install(), "cannot restore 1 of the checkpoints, which an earlier one saved")
}
