package integration

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/stretchr/testify/require"
)

// node is one test's view of a machine: a containerd, a policy and an audit log.
// When the test ends, it checks that nothing is left on that machine.
type node struct {
	testing.TB
	*daemon
	ctx       context.Context
	namespace string
	image     containerd.Image
	// backend is the one that the policy's default profile has.
	backend string
	// policy is empty if the shim is to find one by itself.
	policy, auditLog string
}

func newNode(t testing.TB, d *daemon, namespace string) *node {
	ctx, cancel := context.WithCancel(namespaces.WithNamespace(context.Background(), namespace))
	n := &node{TB: t, daemon: d, ctx: ctx, namespace: namespace, auditLog: "/var/log/bulkhead/audit.jsonl"}
	n.image = d.image(ctx, t, namespace)
	before := footprint()
	t.Cleanup(func() {
		defer cancel()
		n.requireNothingLeft(before)
	})
	return n
}

// withProfile gives the node a policy whose default profile has one backend,
// and the settings in extra, which may go on to other tables.
func (n *node) withProfile(backend, extra string) *node {
	dir := n.TempDir()
	n.backend, n.auditLog = backend, filepath.Join(dir, "audit.jsonl")
	if backend == "external" {
		extra += "\n[backends.external]\nshim = 'io.containerd.runc.v2'\nisolation = 'container'"
	}
	n.policy = write(n, filepath.Join(dir, "policy.toml"),
		fmt.Sprintf("version = 1\naudit.path = %q\ndefault_profile = 'test'\n[profiles.test]\nbackends = [%q]\n%s\n", n.auditLog, backend, extra))
	return n
}

var backendsFlag = flag.String("backends", "runc,gvisor,firecracker,external", "the backends that the stories run on; external is the stock runc shim")

// builtInOnly matches the tests of what bulkhead does not do through another shim.
var builtInOnly = regexp.MustCompile("^Test(Egress|Monitor|Client|CRI|GeneratedCode)")

// onRunc reports whether the node's workloads share its kernel.
func (n *node) onRunc() bool { return n.backend == "runc" || n.backend == "external" }

// onBackends runs a story once for each backend that was asked for and can run here.
func onBackends(t *testing.T, story func(t *testing.T, backend string)) {
	for backend := range strings.SplitSeq(*backendsFlag, ",") {
		if backend == "external" && builtInOnly.MatchString(t.Name()) {
			continue
		}
		t.Run(backend, func(t *testing.T) {
			needBackend(t, backend)
			story(t, backend)
		})
	}
}

func needBackend(t *testing.T, backend string) {
	if !slices.Contains(strings.Split(*backendsFlag, ","), backend) {
		t.Skipf("-backends leaves out %s", backend)
	}
	if backend != "firecracker" {
		return
	}
	if _, err := exec.LookPath("firecracker"); err != nil {
		t.Skip("VM test: firecracker is not on PATH")
	}
	if os.Getenv("TESTVM") == "" {
		t.Skip("VM test: make test-vm runs it, in the emulated host")
	}
}

// onEachBackend runs a story once for each backend, with extra in its profile.
func onEachBackend(t *testing.T, extra string, story func(t *testing.T, n *node)) {
	inNamespace(t, "default", extra, story)
}

func inNamespace(t *testing.T, namespace, extra string, story func(t *testing.T, n *node)) {
	onBackends(t, func(t *testing.T, backend string) {
		story(t, newNode(t, sharedDaemon(t), namespace).withProfile(backend, extra))
	})
}

var lastID atomic.Int64

// newID returns IDs of which some start with others, as c1 and c10 do.
func newID() string { return fmt.Sprintf("c%d", lastID.Add(1)) }

func (n *node) ctr(stdin io.Reader, args ...string) result {
	return command(stdin, "ctr", append([]string{"--address", n.socket(), "--namespace", n.namespace}, args...)...)
}

// ctrRun is ctr run with the given flags, of a shell script.
func (n *node) ctrRun(id, script string, flags ...string) result {
	args := []string{"run", "--runtime", runtimeName, "--cgroup", cgroupRoot + "/" + id}
	if n.policy != "" {
		args = append(args, "--runtime-config-path", n.policy)
	}
	return n.ctr(nil, slices.Concat(args, flags, []string{imageName, id, "sh", "-c", script})...)
}

// record is a line of the audit log.
type record struct {
	Version                                         int
	Time                                            time.Time
	Event, Namespace, ID, Profile, Backend, Request string
	Rule, Reason, Egress                            string
	ExitCode                                        *int `json:"exit_code"`
	Action, Protocol, Name, Address                 string
	Program, Path, Cwd                              string
	Args                                            []string
	Pid, Parent, UID, Port, Dropped                 int
	Allow                                           []string
	Changes                                         []string
	Violations, Waived                              []struct{ Check, Message string }
}

// records returns the audit log's lines about one container.
func (n *node) records(id string) (found []record) {
	for line := range strings.Lines(read(n.auditLog)) {
		var r record
		require.NoError(n, json.Unmarshal([]byte(line), &r), line)
		if r.ID == id {
			found = append(found, r)
		}
	}
	return found
}

// exitRecord returns a container's one exit in the audit log.
func (n *node) exitRecord(id string) record {
	exits := slices.DeleteFunc(n.records(id), func(r record) bool { return r.Event != "exit" })
	require.Len(n, exits, 1)
	return exits[0]
}

// footprint lists the processes, mounts, interfaces, cgroups, sockets and state that exist now.
// A jail is in its bundle. Taps and filter rules are in namespaces that only a process or a mount can keep.
func footprint() (items []string) {
	items = processes()
	for line := range strings.Lines(read("/proc/self/mountinfo")) {
		// CRI's own go when the kubelet collects its garbage.
		if point := strings.Fields(line)[4]; !strings.Contains(point, "/io.containerd.grpc.v1.cri/") {
			items = append(items, "mount "+point)
		}
	}
	links, _ := net.Interfaces()
	for _, link := range links {
		if link.Flags&net.FlagLoopback == 0 && !*clientsFlag { // whose bridges stay
			items = append(items, "interface "+link.Name)
		}
	}
	for _, pattern := range []string{
		"/sys/fs/cgroup" + cgroupRoot + "/*/.", "/sys/fs/cgroup/*" + cgroupRoot + "/*/.",
		"/sys/fs/cgroup/bulkhead.slice/*/.", "/run/bulkhead/[^.]*/*", "/run/bulkhead/.runc/[^.]*/*", "/run/bulkhead/.g/*", "/run/bulkhead/.shims/*", "/run/bulkhead/.tmp/*", "/run/containerd/runc/*/*", "/run/bulkhead/.fc/trial", os.TempDir() + "/c*/root/io.containerd.runtime.v2.task/*/*",
		"/run/*/io.containerd.runtime.v2.task/*/*", os.TempDir() + "/pty*", os.TempDir() + "/runc*",
	} {
		dirsOnly := strings.HasSuffix(pattern, "/.")
		paths, _ := filepath.Glob(strings.TrimSuffix(pattern, "/."))
		for _, path := range paths {
			if info, err := os.Lstat(path); err == nil && (info.IsDir() || !dirsOnly) {
				items = append(items, "path "+path)
			}
		}
	}
	_ = filepath.WalkDir("/run", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case entry.Name() == "pins" || entry.Name() == "rootfs":
			return fs.SkipDir
		case entry.Type() == fs.ModeSocket && !strings.Contains(path, "containerd.sock"):
			items = append(items, "socket "+path)
		}
		return nil //nolint:nilerr // Files come and go during the walk.
	})
	return items
}

func processes() (items []string) {
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		// containerd itself may have been restarted.
		cmdline := strings.ReplaceAll(read(dir+"/cmdline"), "\x00", " ")
		if kernelThread := strings.Contains(read(dir+"/status"), "\nPPid:\t2\n") && underSystemd; !kernelThread && !strings.Contains(cmdline, "/config.toml") {
			items = append(items, "process "+dir+" "+cmdline)
		}
	}
	return items
}

// leftSince waits a while for all that is new since before to go, and returns what stays.
func leftSince(before []string) (left []string) {
	for deadline := time.Now().Add(time.Duration(count(10, 60)) * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if left = slices.DeleteFunc(footprint(), func(item string) bool { return slices.Contains(before, item) }); len(left) == 0 {
			break
		}
	}
	return left
}

func (n *node) requireNothingLeft(before []string) {
	if left := leftSince(before); len(left) > 0 {
		n.Errorf("left behind:\n%s", strings.Join(left, "\n"))
	}
	if n.Failed() {
		log := read(n.log())
		n.Logf("the end of containerd's log:\n%s", log[max(0, len(log)-1500):])
	}
}
