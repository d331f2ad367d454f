package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/cleanup"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/names"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/rootless"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/stdio"
)

// createRequest is containerd's Create, with its spec and options parsed.
type createRequest struct {
	policy.Request
	options admission.Options
	// violations holds the reasons to refuse that were found outside the spec, such as an unknown runtime option.
	violations []policy.Violation
}

// Admit decides a Create, writes the verdict to the audit log, and prepares the admitted container for its backend.
// If it succeeds, the caller must call Create or Abandon. If it fails, nothing is left but the audit record.
func (m *Manager) Admit(ctx context.Context, r *taskapi.CreateTaskRequest) (*Container, error) {
	c, err := m.newContainer(r)
	if err != nil {
		return nil, err
	}
	if m.config.Rootless {
		violation := policy.Violationf("host.rootless", "%s", rootless.ErrUnsupported.Error())
		return nil, c.refuse(ctx, audit.Record{Request: "create"}, violation)
	}
	rootfs := rootfsDir(c.record.Bundle)
	undo := cleanup.Make(func() { warn(ctx, "unmount the root", m.config.Host.UnmountRootfs(rootfs)) })
	defer undo.Clean()

	request, err := c.readRequest(ctx, r)
	if err != nil {
		return nil, err
	}
	undo.Add(func() { c.sandbox.restore.release(ctx, c) })

	// The image's symlinks are part of what is checked, so the root is mounted before the policy runs.
	if len(r.GetRootfs()) > 0 {
		if err := m.config.Host.MountRootfs(r.GetRootfs(), rootfs); err != nil {
			// The error is not wrapped: containerd would take "not implemented" as a sign to retry with an older API.
			return nil, fmt.Errorf("mount the root: %s", err.Error())
		}
	}

	result, err := c.decide(ctx, request)
	if err != nil {
		return nil, err
	}
	if err := c.recordVerdict(ctx, c.createRecord(request, result), result.Verdict); err != nil {
		result.Close()
		return nil, err
	}
	undo.Add(func() { c.Abandon(ctx) })

	err = c.prepare(ctx, request, result)
	result.Close()
	if err != nil {
		return nil, err
	}
	undo.Release()
	return c, nil
}

func rootfsDir(bundle string) string {
	return filepath.Join(bundle, "rootfs")
}

func (m *Manager) newContainer(r *taskapi.CreateTaskRequest) (*Container, error) {
	bundle, err := filepath.EvalSymlinks(r.GetBundle())
	if err != nil {
		return nil, err
	}
	record := m.config.Store.New(backends.Instance{
		Namespace: m.config.Namespace,
		ID:        r.GetID(),
		SandboxID: r.GetID(),
		Bundle:    bundle,
	})
	record.Status = state.Creating
	record.Created = time.Now().UTC()
	record.AuditPath = m.config.DefaultAuditLog
	record.Shim = proc.Identify(os.Getpid())
	record.Session, _ = unix.Getsid(0)
	record.Socket = m.config.Socket

	return &Container{
		id:         r.GetID(),
		manager:    m,
		record:     *record,
		stopped:    make(chan struct{}),
		admitBegan: time.Now(),
		stdio: stdio.Config{
			Stdin:     r.GetStdin(),
			Stdout:    r.GetStdout(),
			Stderr:    r.GetStderr(),
			Terminal:  r.GetTerminal(),
			Namespace: m.config.Namespace,
			ID:        r.GetID(),
		},
	}, nil
}

// readRequest parses the spec and the options, and finds the container's sandbox. It refuses a request that the policy
// cannot even be asked about.
func (c *Container) readRequest(ctx context.Context, r *taskapi.CreateTaskRequest) (*createRequest, error) {
	request := &createRequest{Request: policy.Request{
		Namespace:   c.record.Namespace,
		ID:          c.id,
		Runtime:     c.manager.config.Runtime,
		Bundle:      c.record.Bundle,
		Logs:        c.stdio.Streams(),
		RootOptions: rootOverlayOptions(r.GetRootfs()),
	}}
	request.Host = &policy.Host{WasmLayer: admission.WasmLayerOf(ctx, c.manager.config.Containerd, &request.Request)}
	request.options, request.violations = admission.ParseOptions(r.GetOptions())
	request.RestoreDir = cmp.Or(r.GetCheckpoint(), request.options.RestoreDir)
	if parent := r.GetParentCheckpoint(); parent != "" {
		request.violations = append(request.violations, admission.RefuseRestore(parent))
	}

	spec, specErr := admission.ReadSpec(filepath.Join(request.Bundle, "config.json"))
	if specErr == nil {
		request.Spec = spec
		c.record.Pod = request.PodID()
		c.record.DockerDir = names.DockerDir(&request.Request)
		c.record.Names = names.Of(&request.Request)
	}
	// The policy is needed even if the spec is unreadable, because it says where the refusal is logged.
	fatal := c.joinOrCreateSandbox(request.options.ConfigPath)
	switch {
	case errors.Is(specErr, admission.ErrSpecTooLarge):
		fatal = append(fatal, policy.Violationf("spec.limit", "%s", specErr.Error()))
	case specErr != nil:
		fatal = append(fatal, policy.Violationf("spec.invalid", "%s", specErr.Error()))
	}
	if len(fatal) > 0 {
		return nil, c.refuse(ctx, audit.Record{Request: "create"}, append(fatal, request.violations...)...)
	}
	return request, nil
}

// joinOrCreateSandbox puts c in its pod's sandbox, or in a new one under the policy that is in force now. It returns
// the reasons why it could not.
func (c *Container) joinOrCreateSandbox(policyPath string) []policy.Violation {
	var violations []policy.Violation
	if pod := c.record.Pod; pod != "" && pod != c.id {
		c.sandbox = c.manager.findPod(pod)
		if c.sandbox != nil {
			c.record.SandboxID = pod
			c.record.AuditPath = c.sandbox.admitter.Policy.AuditPath()
			return nil
		}
		violations = append(violations, policy.Violationf("pod.missing",
			"the pod %s is not running under bulkhead; start its pause container first, with the same runtime", pod))
	}

	config := &c.manager.config
	loaded, err := admission.LoadPolicy(policyPath, config.Backends)
	if err != nil {
		return append(violations, policy.Violationf("policy.invalid", "%s", err.Error()))
	}
	c.record.AuditPath = loaded.AuditPath()
	c.sandbox = &Sandbox{
		manager:      c.manager,
		root:         c,
		egress:       egressState{gateways: map[*Container]Gateway{}},
		loggedBytes:  map[string]int64{},
		startedNames: map[string]bool{},
		gate:         semaphore.NewWeighted(gateWeight),
		admitter: &admission.Admitter{
			Policy:   loaded,
			Backends: config.Backends,
			Store:    config.Store,
			Sockets:  config.ProtectedSockets,
		},
	}
	return violations
}

// rootOverlayOptions returns the options of the mount that ends up on top of the root, if that is an overlay.
func rootOverlayOptions(rootfs []*types.Mount) []string {
	if len(rootfs) == 0 {
		return nil
	}
	// A mount with a target may or may not lead back to the root. Admission then reads the mount table instead.
	top := rootfs[len(rootfs)-1]
	if top.GetType() != "overlay" || top.GetTarget() != "" {
		return nil
	}
	return top.GetOptions()
}

// decide returns the verdict on the request, and the caller must close it. An error is a refusal that has been recorded.
func (c *Container) decide(ctx context.Context, request *createRequest) (result *admission.Result, err error) {
	result = c.askPolicy(ctx, request)
	// These count only if all else is admitted, since a request that the policy refuses learns nothing about checkpoints.
	var restoreViolations []policy.Violation
	checkpointName := request.CheckpointName()
	if c.isRoot() {
		c.sandbox.secrets.declared = c.sandbox.admitter.Policy.Secrets(result.Profile)
		if !slices.ContainsFunc(result.Violations, func(v policy.Violation) bool { return v.Check == "checkpoint" }) {
			restoreViolations = c.sandbox.openCheckpoint(ctx, request, result.Profile)
		}
	} else {
		c.memberName = request.Spec.Annotations[criContainerName]
	}
	if foreign := c.foreignSecrets(result); len(c.sandbox.secrets.declared) > 0 || len(foreign) > 0 {
		// This result has the values in its spec, and may quote them. It has served only to name the profile.
		result.Close()
		result, err = c.askPolicyWithPlaceholders(ctx, request, result.Profile, foreign)
		if err != nil {
			return nil, err
		}
	}
	if request.CheckpointName() != checkpointName {
		restoreViolations = []policy.Violation{policy.Violationf("secret.invalid",
			"a secret's value also occurs in %s; give the checkpoint another name", policy.AnnotationRestore)}
	}
	if result.Admitted() {
		result.Violations = restoreViolations
	}
	if result.Admitted() && c.isRoot() {
		result.Violations = c.sandbox.adoptDecision(ctx, result.Decision)
	}

	c.record.Profile = result.Profile
	c.record.Backend = result.Backend.Name
	if result.Admitted() {
		c.useBackend(ctx, request, result)
		c.admitRestore(ctx, result)
	}
	return result, nil
}

// askPolicy judges the request's spec as it is now. The caller must close the result.
func (c *Container) askPolicy(ctx context.Context, request *createRequest) *admission.Result {
	var pause *state.Record
	if !c.isRoot() {
		pause = c.sandbox.root.Record()
		request.Pod = c.sandbox.root.plan.Decision()
	}
	result := c.sandbox.admitter.Admit(ctx, request.Request, pause)
	result.Violations = append(result.Violations, request.violations...)
	return result
}

// adoptDecision takes the sandbox's first egress rules from its root container's decision, and notes which policy they
// come from. It returns the reasons why it could not.
func (s *Sandbox) adoptDecision(ctx context.Context, decision *policy.Decision) []policy.Violation {
	proxyAuth, err := admission.ReadProxyAuth(decision.Egress, &decision.Network)
	if err != nil {
		return []policy.Violation{policy.Violationf("policy.invalid", "%s", err.Error())}
	}
	keys, err := newKeys(&decision.Network, s.secrets.known.Credentials, s.restore.savedKeys().Authority)
	if err != nil {
		return []policy.Violation{policy.Violationf("secret.invalid", "%s", err.Error())}
	}
	s.setRules(ctx, egress.Rules{Enforced: decision.Egress, Network: decision.Network, ProxyAuth: proxyAuth, Keys: keys})

	s.root.record.Policy = s.admitter.Policy.Path
	s.root.record.PolicyDigest = s.admitter.Policy.ProfileDigest(decision.Profile)
	return nil
}

// useBackend notes the chosen backend, and all that its Destroy and a checkpoint will need.
func (c *Container) useBackend(ctx context.Context, request *createRequest, result *admission.Result) {
	c.rootPath = request.SourcePath(policy.RootFS)
	c.rootOptions = request.RootOptions

	record := &c.record
	record.External = result.Backend.Shim != ""
	record.Fingerprint = result.Fingerprint()
	record.Program = result.Program
	record.ProgramVersion = result.Version
	record.CgroupsPath = result.Spec.Linux.CgroupsPath
	// CRI drops the SystemdCgroup option when it passes ConfigPath, so the form of the path counts too.
	record.SystemdCgroup = request.options.SystemdCgroup || isSystemdCgroupsPath(record.CgroupsPath)

	c.backend = admission.FindBackend(c.manager.config.Backends, record.Backend, record.External)
	if c.isRoot() {
		c.sandbox.identifyBuild(ctx, result)
	}
}

// isSystemdCgroupsPath reports whether a cgroupsPath has the systemd driver's form, slice:prefix:name.
func isSystemdCgroupsPath(path string) bool {
	return !filepath.IsAbs(path) && strings.Count(path, ":") == 2
}

// createRecord returns the audit record of a Create, without its verdict.
func (c *Container) createRecord(request *createRequest, result *admission.Result) audit.Record {
	s := c.sandbox
	// A reload may have made the pod's mode stricter than the policy that its members are admitted under.
	mode := result.Egress
	if request.Pod != nil {
		mode = max(mode, s.egress.rules().Enforced)
	}
	entry := audit.Record{
		Request:    "create",
		Program:    programOf(request.Spec.Process),
		Policy:     s.admitter.Policy.Name(),
		Rule:       result.Rule,
		Traits:     result.Traits,
		Egress:     mode.String(),
		PassedOver: result.PassedOver,
	}
	if result.Admitted() {
		entry.Mounts = result.HostMounts()
	} else {
		entry.Checkpoint = request.CheckpointName()
	}
	if c.restored != nil {
		entry.Checkpoint = s.restore.checkpoint.Manifest.Name
	}
	return entry
}
