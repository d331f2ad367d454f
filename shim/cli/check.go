package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/reap"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

type checkOptions struct {
	policy    string
	namespace string
	id        string
	runtime   string
	offline   bool
	json      bool
}

func checkCommand(deps dependencies) *cobra.Command {
	var o checkOptions
	cmd := &cobra.Command{
		Use:   "check [flags] BUNDLE|CONFIG_JSON",
		Short: "Show whether a spec would be admitted, on which backend, and why",
		Long: `Show whether an OCI spec would be admitted, on which backend, and why. This runs
the shim's own admission code, but does not start the container.

Exit status: 0 admitted, 1 refused, 2 wrong arguments or unreadable input.`,
		Example: `  bulkhead check config.json
  bulkhead check --offline --policy new.toml --namespace k8s.io pod.json
  ctr container info --spec web | bulkhead check --json /dev/stdin`,
		Args: withUsage(cobra.ExactArgs(1)),
		RunE: func(cmd *cobra.Command, args []string) error {
			return o.run(cmd, deps, args[0])
		},
	}

	addPolicyFlag(cmd, &o.policy)
	flags := cmd.Flags()
	flags.StringVarP(&o.namespace, "namespace", "n", "",
		"containerd namespace `NAME`: k8s.io for Kubernetes, moby for Docker (default: the bundle's, or default)")
	flags.StringVar(&o.id, "id", "", "the container's `ID` (default: the end of its cgroup path)")
	flags.StringVar(&o.runtime, "runtime", invocation.RuntimeName, "runtime `NAME` that the client asks for")
	flags.BoolVar(&o.offline, "offline", false,
		"do not inspect this host, and assume that it supports every backend and floor")
	flags.BoolVar(&o.json, "json", false, "print JSON")
	completeFlag(cmd, "namespace", "default", "k8s.io", "moby")
	return cmd
}

// run checks the spec at target, which is a bundle or a config.json.
func (o *checkOptions) run(cmd *cobra.Command, deps dependencies, target string) error {
	loaded, err := o.loadPolicy(deps.backends)
	if err != nil {
		return err
	}
	decision, err := o.decide(cmd, deps, loaded, target)
	if err != nil {
		return err
	}

	report := newCheckReport(loaded.Name(), decision)
	if o.json {
		if err := printJSON(cmd.OutOrStdout(), report); err != nil {
			return err
		}
	} else {
		report.print(cmd.OutOrStdout())
	}
	if !report.Admitted {
		return exitStatus(statusRejected)
	}
	return nil
}

func (o *checkOptions) loadPolicy(all []backends.Backend) (admission.Policy, error) {
	if o.policy == "" && !o.offline {
		return admission.LoadPolicy("", all)
	}

	path := cmp.Or(o.policy, os.Getenv(admission.PolicyEnv))
	if path == "" {
		return admission.BuiltinPolicy(all), nil
	}
	// This may be a draft that an ordinary user owns, so the shim's check of the owner and mode does not apply.
	loaded, _, err := admission.ReadPolicy(path, all)
	return loaded, err
}

func (o *checkOptions) decide(
	cmd *cobra.Command, deps dependencies, loaded admission.Policy, target string,
) (*policy.Decision, error) {
	request, err := o.readRequest(target)
	if errors.Is(err, admission.ErrSpecTooLarge) {
		// The shim refuses such a spec, so this is a decision and not an unreadable input.
		violation := policy.Violationf("spec.limit", "%s", err.Error())
		return &policy.Decision{Verdict: policy.Verdict{Violations: []policy.Violation{violation}}}, nil
	}
	if err != nil {
		return nil, err
	}

	// The first decision only names the profile. It may quote a secret's value, so nothing else of it is shown.
	match := loaded.Admit(&request)
	substitution := o.substituteSecrets(loaded, match.Profile, &request)
	if !substitution.Admitted() {
		refusal := policy.Verdict{Violations: substitution.Violations}
		return &policy.Decision{Verdict: refusal, Profile: match.Profile, Rule: match.Rule}, nil
	}

	var decision *policy.Decision
	if o.offline {
		decision = loaded.Admit(&request)
	} else {
		decision, err = admitOnHost(cmd.Context(), deps, loaded, request)
		if err != nil {
			return nil, err
		}
		checkCAFile(decision)
	}
	if decision.Admitted() {
		decision.Changes = append(decision.Changes, substitution.Changes...)
	}

	if !decision.Admitted() && o.namespace == "" {
		suggestNamespace(cmd, request)
	}
	return decision, nil
}

// admitOnHost runs admission as the shim does, with this host's mounts and backends.
func admitOnHost(
	ctx context.Context, deps dependencies, loaded admission.Policy, request policy.Request,
) (*policy.Decision, error) {
	if err := reap.Start(); err != nil {
		return nil, err
	}
	// Probing a backend can boot a VM, which must be removed even after a signal.
	deps.signals.waitForCommand(cleanupTimeout)

	admitter := &admission.Admitter{Policy: loaded, Backends: deps.backends, Store: state.NewStore(deps.dirs)}
	result := admitter.Admit(ctx, request, nil)
	defer result.Close()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return result.Decision, nil
}

// readRequest builds the request that containerd would make for the spec at target.
func (o *checkOptions) readRequest(target string) (policy.Request, error) {
	file := target
	if info, err := os.Stat(target); err == nil && info.IsDir() {
		file = filepath.Join(target, "config.json")
	}
	spec, err := admission.ReadSpec(file)
	if err != nil {
		return policy.Request{}, err
	}
	if spec.Version == "" && spec.Process == nil {
		return policy.Request{}, fmt.Errorf("%s is not an OCI spec; give a bundle's config.json", file)
	}

	bundle, err := filepath.Abs(filepath.Dir(file))
	if err != nil {
		return policy.Request{}, err
	}
	if resolved, err := filepath.EvalSymlinks(bundle); err == nil && !o.offline {
		bundle = resolved
	}

	namespace, id := inferContainer(bundle, spec)
	request := policy.Request{
		Namespace: cmp.Or(o.namespace, namespace),
		ID:        cmp.Or(o.id, id),
		Runtime:   o.runtime,
		Bundle:    bundle,
		Spec:      spec,
	}
	// The log URI is part of the create request and not of the spec, but nerdctl also stores it in an annotation.
	if uri := spec.Annotations["nerdctl/log-uri"]; strings.Contains(uri, "://") {
		request.Logs = []string{uri}
	}
	return request, nil
}

// inferContainer returns the defaults for --namespace and --id.
func inferContainer(bundle string, spec *specs.Spec) (namespace, id string) {
	// containerd keeps a bundle in STATE/io.containerd.runtime.v2.task/NAMESPACE/ID.
	if _, rest, ok := strings.Cut(bundle, "/io.containerd.runtime.v2.task/"); ok {
		namespace, id, _ = strings.Cut(rest, "/")
		return namespace, id
	}

	// A cgroup path is /PARENT/ID, or SLICE:PREFIX:ID with the systemd driver.
	if spec.Linux != nil {
		cgroup := spec.Linux.CgroupsPath
		id = cgroup[strings.LastIndexAny(cgroup, "/:")+1:]
	}
	return "default", id
}

// suggestNamespace prints a hint if the spec seems to come from a client that uses another containerd namespace.
func suggestNamespace(cmd *cobra.Command, request policy.Request) {
	guess := likelyNamespace(request.Spec)
	if guess != "" && guess != request.Namespace {
		const hint = "bulkhead: this looks like a spec from the namespace %s; if so, pass --namespace %[1]s\n"
		cmd.PrintErrf(hint, printable(guess))
	}
}

func likelyNamespace(spec *specs.Spec) string {
	switch {
	case spec.Annotations["io.kubernetes.cri.container-type"] != "":
		return "k8s.io"
	case spec.Linux != nil && strings.Contains(spec.Linux.CgroupsPath, "docker"):
		return "moby"
	}
	return spec.Annotations["nerdctl/namespace"]
}

// checkReport is the output of check --json.
type checkReport struct {
	Admitted   bool                `json:"admitted"`
	Profile    string              `json:"profile"`
	Backend    string              `json:"backend"`
	Violations []policy.Violation  `json:"violations"`
	Policy     string              `json:"policy"`
	Rule       string              `json:"rule"`
	Floors     []policy.Floor      `json:"floors"`
	Egress     string              `json:"egress"`
	Network    checkedNetwork      `json:"network,omitzero"`
	PassedOver []policy.PassedOver `json:"passed_over"`
	Waived     []policy.Violation  `json:"waived"`
	Changes    []string            `json:"changes"`
}

func newCheckReport(policyName string, d *policy.Decision) *checkReport {
	return &checkReport{
		Admitted:   d.Admitted(),
		Profile:    d.Profile,
		Backend:    d.Backend.Name,
		Violations: orEmpty(d.Violations),
		Policy:     policyName,
		Rule:       d.Rule,
		Floors:     orEmpty(d.Floors),
		Egress:     d.Egress.String(),
		Network:    newCheckedNetwork(d),
		PassedOver: orEmpty(d.PassedOver),
		Waived:     orEmpty(d.Waived),
		Changes:    orEmpty(d.Changes),
	}
}

func (r *checkReport) print(w io.Writer) {
	line := func(label, format string, args ...any) {
		fmt.Fprintf(w, "  %-12s %s\n", label, printable(fmt.Sprintf(format, args...)))
	}

	if r.Admitted {
		fmt.Fprintln(w, "admitted on", printable(r.Backend))
	} else {
		fmt.Fprintln(w, "refused")
	}
	for _, v := range r.Violations {
		line("violation", "[%s]: %s", v.Check, v.Message)
	}

	line("policy", "%s", r.Policy)
	if r.Rule != "" {
		line("profile", "%s, by the rule '%s'", r.Profile, r.Rule)
	} else if r.Profile != "" {
		line("profile", "%s, the default: no rule matched", r.Profile)
	}

	for _, f := range r.Floors {
		line("floor", "%s needs %s", f.Trait, f.Requires)
	}
	for _, p := range r.PassedOver {
		line("passed over", "%s: %s", p.Backend, p.Reason)
	}
	if r.Backend != "" {
		line("backend", "%s, with egress %s", r.Backend, r.Egress)
		for _, setting := range r.Network.lines() {
			line("network", "%s", setting)
		}
	}

	for _, v := range r.Waived {
		line("waived", "[%s]: %s", v.Check, v.Message)
	}
	for _, change := range r.Changes {
		line("change", "%s", change)
	}
}
