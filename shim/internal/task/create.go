package task

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/cleanup"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/stdio"
)

// Create admits a container and has its backend make it. If it fails, nothing is left.
func (s *Service) Create(ctx context.Context, r *taskapi.CreateTaskRequest) (*taskapi.CreateTaskResponse, error) {
	// Both become folder names.
	if err := errors.Join(identifiers.Validate(r.GetID()), identifiers.Validate(s.Namespace)); err != nil {
		return nil, err
	}
	if err := s.reserve(r.GetID()); err != nil {
		return nil, err
	}
	undo := cleanup.Make(func() { s.remove(r.GetID()) })
	defer undo.Clean()
	ctx, cancel := context.WithTimeout(ctx, setUpTimeout)
	defer cancel()

	c, err := s.newContainer(r)
	if err != nil {
		return nil, err
	}
	// The image's symlinks are part of what is checked, so it is mounted first.
	undo.Add(func() { warn(ctx, "unmount the root", mounts.Detach(rootfsDir(c.record.Bundle))) })
	ticket, err := s.admit(ctx, c, r)
	if err != nil {
		return nil, err
	}
	undo.Add(func() { c.abandon(ctx) })
	s.watch(ctx, c, ticket)
	if err := c.create(ctx, ticket, s.Containerd); err != nil {
		return nil, err
	}
	undo.Release()

	pid := wire(c.running.Pid())
	s.Events.Publish(topicCreate, &eventtypes.TaskCreate{
		ContainerID: c.id, Bundle: r.GetBundle(), Rootfs: r.GetRootfs(), Pid: pid,
		IO: &eventtypes.TaskIO{Stdin: r.GetStdin(), Stdout: r.GetStdout(), Stderr: r.GetStderr(), Terminal: r.GetTerminal()},
	})
	s.add(c)
	go c.supervise(context.WithoutCancel(ctx))
	return &taskapi.CreateTaskResponse{Pid: pid}, nil
}

func rootfsDir(bundle string) string { return filepath.Join(bundle, "rootfs") }

func (s *Service) newContainer(r *taskapi.CreateTaskRequest) (*container, error) {
	bundle, err := filepath.EvalSymlinks(r.GetBundle())
	if err != nil {
		return nil, err
	}
	session, _ := unix.Getsid(0)
	over, setOver := context.WithCancel(context.Background())
	c := &container{
		over: over, setOver: setOver,
		id: r.GetID(), bundle: r.GetBundle(), events: s.Events, execs: map[string]*process{},
		init: newProcess(stdio.Config{
			Stdin: r.GetStdin(), Stdout: r.GetStdout(), Stderr: r.GetStderr(), Terminal: r.GetTerminal(), Namespace: s.Namespace, ID: r.GetID(),
		}),
	}
	c.record = *state.NewStore(backends.DefaultDirs()).New(backends.Instance{Namespace: s.Namespace, ID: r.GetID(), SandboxID: r.GetID(), Bundle: bundle})
	c.record.AuditPath, c.record.Created, c.record.Status = policy.DefaultAuditPath, time.Now().UTC(), state.Creating
	c.record.Shim, c.record.Session, c.record.Socket = proc.Identify(os.Getpid()), session, s.Socket
	return c, nil
}

// admit decides the container and records the decision.
func (s *Service) admit(ctx context.Context, c *container, r *taskapi.CreateTaskRequest) (*admission.Result, error) {
	entry := audit.Record{Request: "create"}
	options, violations := admission.ParseOptions(r.GetOptions())
	if from := cmp.Or(r.GetCheckpoint(), r.GetParentCheckpoint()); from != "" {
		violations = append(violations, admission.RefuseRestore(from))
	}
	request := policy.Request{Namespace: s.Namespace, ID: c.id, Runtime: s.Runtime, Bundle: c.record.Bundle, Logs: c.init.paths.Logs()}
	request.RootOptions = rootOverlayOptions(r)
	var specErr error
	request.Spec, specErr = admission.ReadSpec(filepath.Join(request.Bundle, "config.json"))
	pod, obstacles := s.findGate(c, &request, options.ConfigPath)
	switch {
	case errors.Is(specErr, admission.ErrSpecTooLarge):
		obstacles = append(obstacles, policy.Violationf("spec.limit", "%s", specErr.Error()))
	case specErr != nil:
		obstacles = append(obstacles, policy.Violationf("spec.invalid", "%s", specErr.Error()))
	}
	if len(obstacles) > 0 {
		return nil, c.judge(ctx, entry, policy.Verdict{Violations: append(obstacles, violations...)})
	}
	if err := mountRoot(request.Bundle, r); err != nil {
		return nil, err
	}

	ticket := c.gate.Admit(ctx, request, pod)
	ticket.Violations = append(ticket.Violations, violations...)
	c.record.Profile, c.record.Backend = ticket.Profile, ticket.Backend.Name
	entry.Policy, entry.Rule, entry.Traits = c.gate.Policy.Name(), ticket.Rule, ticket.Traits
	entry.Egress, entry.PassedOver = ticket.Egress.String(), ticket.PassedOver
	if p := request.Spec.Process; p != nil && len(p.Args) > 0 {
		entry.Program = p.Args[0]
	}
	if err := c.judge(ctx, entry, ticket.Verdict); err != nil {
		ticket.Close()
		return nil, err
	}

	c.record.External = ticket.Backend.Shim != ""
	c.decision, c.backend, c.root = ticket.Decision, admission.Backend(s.Backends, c.record.Backend, c.record.External), request.SourcePath(policy.RootFS)
	c.init.paths.UID, c.init.paths.GID = int(options.IoUID), int(options.IoGID)
	c.shimCgroup = options.ShimCgroup
	c.record.Fingerprint, c.record.Program, c.record.ProgramVersion = ticket.Fingerprint(), ticket.Program, ticket.Version
	c.record.CgroupsPath = ticket.Spec.Linux.CgroupsPath
	// CRI drops SystemdCgroup when it passes ConfigPath, but the path has systemd's form.
	c.record.SystemdCgroup = options.SystemdCgroup || !filepath.IsAbs(c.record.CgroupsPath) && strings.Count(c.record.CgroupsPath, ":") == 2
	return ticket, nil
}

// findGate gives c the policy of its pod, or else the one that is in force now.
// It returns the record of the pod's first container, if c is a later one.
func (s *Service) findGate(c *container, request *policy.Request, configPath string) (*state.Record, []policy.Violation) {
	var violations []policy.Violation
	if request.Spec != nil {
		c.record.Pod = request.PodID()
	}
	if pod := c.record.Pod; pod != "" && pod != c.id {
		first, err := s.container(pod)
		if err == nil && first.currentRecord().Pod == pod && first.init.snapshot().status != stopped {
			c.gate, c.record.AuditPath, c.record.SandboxID, request.Pod = first.gate, first.gate.Policy.AuditPath(), pod, first.decision
			c.pod = first
			return new(first.currentRecord()), nil
		}
		violations = append(violations, policy.Violationf("pod.missing", "the pod %s is not running under bulkhead; start its pause container first, with the same runtime", pod))
	}
	loaded, err := admission.LoadPolicy(configPath, s.Backends)
	if err != nil {
		return nil, append(violations, policy.Violationf("policy.invalid", "%s", err.Error()))
	}
	c.gate, c.record.AuditPath = &admission.Admitter{Policy: loaded, Backends: s.Backends, Sockets: s.Sockets}, loaded.AuditPath()
	return nil, violations
}

// rootOverlayOptions returns the options of the mount that ends up on top of the root, if that is an overlay.
func rootOverlayOptions(r *taskapi.CreateTaskRequest) (options []string) {
	for _, m := range r.GetRootfs() {
		// A target can lead back to the root, so with one the mount table is asked instead.
		options = nil
		if m.GetType() == "overlay" && m.GetTarget() == "" {
			options = m.GetOptions()
		}
	}
	return options
}

func mountRoot(bundle string, r *taskapi.CreateTaskRequest) error {
	if len(r.GetRootfs()) == 0 {
		return nil
	}
	if err := os.MkdirAll(rootfsDir(bundle), 0o711); err != nil {
		return err
	}
	if err := mount.All(mount.FromProto(r.GetRootfs()), rootfsDir(bundle)); err != nil {
		// containerd would take not-implemented for a sign to try an older API.
		return fmt.Errorf("mount the root: %s", err.Error())
	}
	return nil
}

// create makes the admitted container, and closes the ticket.
func (c *container) create(ctx context.Context, ticket *admission.Result, containerd string) error {
	checked := c.init.paths.ResolveFiles(ticket.Locate)
	err := c.prepare(ticket)
	ticket.Close()
	if err != nil {
		return err
	}
	io, err := stdio.Open(ctx, checked)
	if err != nil {
		return err
	}
	// The spec and the request each say whether there is a terminal, and the runtime goes by the spec.
	c.decision.Spec.Process.Terminal = checked.Terminal
	c.running, err = c.backend.Create(ctx, &backends.CreateRequest{
		Instance: c.record.Instance, Decision: c.decision, Containerd: containerd, Stdio: io.Process(), Report: c.monitor.Report,
	})
	if err != nil {
		io.Close()
		return err
	}
	c.init.attach(c.running, io)
	c.record.Status, c.record.Pid = statusName(created), c.running.Pid()
	// If containerd has given up, nobody would ever delete the container.
	return errors.Join(c.record.Save(), ctx.Err())
}

func (c *container) prepare(ticket *admission.Result) error {
	if err := joinCgroup(c.shimCgroup); err != nil {
		return err
	}
	if err := c.record.Save(); err != nil {
		return err
	}
	if err := c.record.Claim(); errors.Is(err, fs.ErrExist) {
		return errdefs.ErrAlreadyExists.WithMessage(err.Error())
	} else if err != nil {
		return err
	}
	if err := c.record.SaveBackup(); err != nil {
		return err
	}
	// Pins outlive their record only if its bundle was removed by hand.
	if err := mounts.Unpin(c.record.Dir()); err != nil {
		return err
	}
	var err error
	if c.network.conf, err = ticket.OpenResolvConf(c.record.Dir(), c.record.Namespace); err != nil {
		return fmt.Errorf("prepare resolv.conf: %w", err)
	}
	if err := ticket.HideDenied(c.record.Bundle); err != nil {
		return fmt.Errorf("hide the denied programs: %w", err)
	}
	return ticket.Prepare(c.record.Dir())
}

// abandon undoes a create that failed after its admission.
func (c *container) abandon(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	recordExit(ctx, &c.record, backends.Exit{Status: failedToRun, At: time.Now()}, "create failed", backends.ResourceUsage{})
	warn(ctx, "clean up after a failed create", destroy(ctx, c.backend, &c.record))
	c.closeNetwork()
	if io := c.init.snapshot().io; io != nil {
		io.Close()
	}
}

func warn(ctx context.Context, doing string, err error) {
	if err != nil {
		log.G(ctx).WithError(err).Warn("could not " + doing)
	}
}
