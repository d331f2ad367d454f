// Package gvisor runs containers in gVisor sandboxes, through runsc.
//
// A sandbox is one process of the node, which ends with its first container
// and with that container's exit status. The shim is its subreaper, and takes
// the status from there: runsc wait comes too late for a short run.
package gvisor

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	gorunc "github.com/containerd/go-runc"
	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/cleanup"
	"gvisor.dev/gvisor/pkg/shim/v1/runsccmd"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

func init() {
	runsccmd.Monitor = &runsccmd.LogMonitor{Next: reaper.Default}
}

// New returns the gVisor backend.
func New() backends.Backend { return &backend{sandboxes: map[string]*sandbox{}} }

type backend struct {
	mu        sync.Mutex
	sandboxes map[string]*sandbox // by state folder
}

func (*backend) Name() string { return policy.GVisor }

func (*backend) Probe(_ context.Context, settings policy.Backend) (string, policy.BackendStatus) {
	program, problem := oci.Find(settings, "runsc", "install gVisor as https://gvisor.dev/docs/user_guide/install/ says")
	return program, policy.BackendStatus{Problem: problem, Egress: network.Modes(), Events: backends.AllEvents()}
}

// stateDir is runsc's root for one sandbox. runsc takes an ID for the prefix
// of another, so in a shared root it would find c1 ambiguous, or delete c10 in
// its place. The name is short because a socket's path starts with it.
func stateDir(inst *backends.Instance) string {
	sum := sha256.Sum256([]byte(inst.Namespace + "/" + inst.SandboxID))
	return filepath.Join(backends.RunDir, ".g", hex.EncodeToString(sum[:7]))
}

func client(inst *backends.Instance) *runsccmd.Runsc {
	return &runsccmd.Runsc{
		Command:   inst.Program,
		Root:      stateDir(inst),
		Log:       filepath.Join(inst.Bundle, "log.json"),
		LogFormat: gorunc.JSON,
		Config:    map[string]string{"systemd-cgroup": strconv.FormatBool(inst.SystemdCgroup)},
		// A call that outlived the shim would race with the clean-up after it.
		PdeathSignal: unix.SIGKILL,
	}
}

// configure turns a decision into runsc's flags.
func configure(flags map[string]string, req *backends.CreateRequest) error {
	d := req.Decision
	flags["overlay2"] = "none"
	if d.Ephemeral && !d.Spec.Root.Readonly {
		// The layer is one unlinked file, on containerd's disk.
		dir := filepath.Join(req.Bundle, "work")
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
		// runsc opens the folder from inside the gofer's root, where an absolute symlink leads elsewhere.
		dir, err := filepath.EvalSymlinks(dir)
		if err != nil {
			return err
		}
		flags["overlay2"] = "root:dir=" + dir
		if d.Limits.Disk > 0 {
			flags["overlay2"] += ",size=" + strconv.FormatInt(d.Limits.Disk, 10)
		}
	}
	switch {
	case d.Egress == policy.EgressNone:
		flags["network"] = "none"
	case d.HostNetwork:
		// gVisor's own stack would take the addresses off the node's interfaces.
		flags["network"] = "host"
	}
	if d.GPU {
		flags["nvproxy"] = "true"
	}
	return nil
}

func (b *backend) Create(ctx context.Context, req *backends.CreateRequest) (backends.Container, error) {
	c := &container{inst: req.Instance, runsc: client(&req.Instance), inPod: req.Decision.Spec.Annotations[podAnnotation] != "", first: req.Decision.Spec.Process}
	if req.Decision.Monitor.Needs(policy.EventExec) {
		c.reportExec = req.Report
	}
	if err := configure(c.runsc.Config, req); err != nil {
		return nil, err
	}
	spec := withOwnUsers(*req.Decision.Spec)
	failUntraceableCalls(spec, c.runsc.Config, req.Decision)
	if err := oci.WriteSpec(req.Bundle, spec); err != nil {
		return nil, err
	}
	if req.ID == req.SandboxID {
		return b.createSandbox(ctx, c, req)
	}
	b.mu.Lock()
	c.sandbox = b.sandboxes[c.runsc.Root]
	b.mu.Unlock()
	if c.sandbox == nil {
		return nil, fmt.Errorf("sandbox %s is not running", req.SandboxID)
	}
	c.sandbox.trace.follow(req.ID, req.Report, req.Decision.Monitor.Hidden...)
	return createMember(ctx, c, req)
}

// withOwnUsers has runsc make a user namespace with the spec's mappings, since it cannot join the one that CRI has made.
func withOwnUsers(spec specs.Spec) *specs.Spec {
	spec.Linux = new(*spec.Linux)
	spec.Linux.Namespaces = slices.Clone(spec.Linux.Namespaces)
	for i, ns := range spec.Linux.Namespaces {
		if ns.Type == specs.UserNamespace && len(spec.Linux.UIDMappings) > 0 {
			spec.Linux.Namespaces[i].Path = ""
		}
	}
	return &spec
}

const podAnnotation = "io.kubernetes.cri.sandbox-id"

func (b *backend) createSandbox(ctx context.Context, c *container, req *backends.CreateRequest) (backends.Container, error) {
	cgroup.WarmUpMigration()
	watch := child.NewExitWatcher()
	defer watch.Close()
	trace, err := startTrace(c, req)
	if err != nil {
		return nil, fmt.Errorf("listen for the sandbox's events: %w", err)
	}
	undo := cleanup.Make(trace.close)
	defer undo.Clean()
	c.runsc.Config["panic-log"] = panicLog(req.Bundle)
	pidFile := filepath.Join(req.Bundle, "init.pid")
	if err := c.create(ctx, req.Stdio, req.Decision.Spec.Process.Terminal, pidFile); err != nil {
		return nil, err
	}
	pid, err := gorunc.ReadPidFile(pidFile)
	if err != nil {
		return nil, err
	}
	c.sandbox = &sandbox{Process: watch.Adopt(pid, c.console), trace: trace}
	if c.sandbox.cgroup, err = cgroup.Of(pid); err != nil {
		return nil, err
	}
	c.oom = c.sandbox.cgroup.WatchOOM()
	c.sandbox.pids = c.sandbox.cgroup.WatchPids()
	c.sandbox.reason = sync.OnceValue(func() string { return c.sandbox.findReason(req.Bundle) })
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sandboxes[c.runsc.Root] = c.sandbox
	undo.Release()
	return &root{container: c}, nil
}

func (b *backend) Destroy(ctx context.Context, inst *backends.Instance) error {
	runsc := client(inst)
	var deleteErr error
	if _, err := os.Stat(runsc.Root); !errors.Is(err, fs.ErrNotExist) {
		deleteErr = runsc.Delete(ctx, inst.ID, &runsccmd.DeleteOpts{Force: true})
	}
	if err := cgroup.Purge(inst.CgroupsPath, inst.ID, inst.SystemdCgroup); err != nil {
		return errors.Join(deleteErr, err)
	}
	b.mu.Lock()
	box := b.sandboxes[runsc.Root]
	if inst.ID == inst.SandboxID {
		delete(b.sandboxes, runsc.Root)
	}
	b.mu.Unlock()
	if inst.ID != inst.SandboxID && box != nil && !box.Ended() {
		box.trace.follow(inst.ID, nil)
		return deleteErr
	}
	// The sandbox is ending, and takes with it whatever runsc could not remove.
	if deleteErr != nil {
		log.G(ctx).WithError(deleteErr).Warn("runsc delete")
	}
	if inst.ID != inst.SandboxID {
		return nil
	}
	// runsc keeps an empty network namespace for its gofers mounted here.
	_ = unix.Unmount(filepath.Join(runsc.Root, "null-netns"), unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	return os.RemoveAll(runsc.Root)
}
