package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/reap"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

type checkOptions struct {
	policy, namespace, id, runtime string
	offline, json                  bool
	signals                        signalHandling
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
	PassedOver []policy.PassedOver `json:"passed_over"`
	Waived     []policy.Violation  `json:"waived"`
	Changes    []string            `json:"changes"`
}

func checkCommand(all []backends.Backend, signals signalHandling) *cobra.Command {
	o := checkOptions{signals: signals}
	cmd := &cobra.Command{
		Use:   "check [flags] BUNDLE|CONFIG_JSON",
		Short: "Say whether a spec would be admitted, on which backend, and why",
		Long: `Say whether a spec would be admitted, on which backend, and why. It runs the
shim's own admission code, and starts nothing.

Exit status: 0 admitted, 1 refused, 2 bad call or unreadable input.`,
		Example: `  bulkhead check config.json
  bulkhead check --offline --policy new.toml --namespace k8s.io pod.json
  ctr container info --spec web | bulkhead check --json /dev/stdin`,
		Args: withUsage(cobra.ExactArgs(1)),
		RunE: func(cmd *cobra.Command, args []string) error {
			report, err := o.check(cmd, args[0], all)
			if err != nil {
				return err
			}
			if o.json {
				err = printJSON(cmd.OutOrStdout(), report)
			} else {
				report.print(cmd.OutOrStdout())
			}
			if err == nil && !report.Admitted {
				return exitStatus(statusNo)
			}
			return err
		},
	}
	policyFlag(cmd, &o.policy)
	cmd.Flags().StringVarP(&o.namespace, "namespace", "n", "", "containerd namespace `NAME`: k8s.io for Kubernetes, moby for Docker (default: the bundle's, or default)")
	cmd.Flags().StringVar(&o.id, "id", "", "the container's `ID` (default: the end of its cgroup path)")
	cmd.Flags().StringVar(&o.runtime, "runtime", invocation.RuntimeName, "runtime `NAME` that the client asks for")
	cmd.Flags().BoolVar(&o.offline, "offline", false, "look at nothing on this host, and assume that every backend and floor works")
	cmd.Flags().BoolVar(&o.json, "json", false, "print JSON")
	_ = cmd.RegisterFlagCompletionFunc("namespace", cobra.FixedCompletions([]string{"default", "k8s.io", "moby"}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func (o *checkOptions) check(cmd *cobra.Command, target string, all []backends.Backend) (*checkReport, error) {
	loaded, err := o.loadPolicy()
	if err != nil {
		return nil, err
	}
	request, err := o.request(target)
	var d *policy.Decision
	switch {
	case errors.Is(err, admission.ErrSpecTooLarge):
		d = &policy.Decision{Verdict: policy.Verdict{Violations: []policy.Violation{policy.Violationf("spec.limit", "%s", err.Error())}}}
	case err != nil:
		return nil, err
	case o.offline:
		d = loaded.Admit(&request)
	default:
		if err := reap.Start(); err != nil {
			return nil, err
		}
		// Admission can boot a trial VM, which must be removed.
		o.signals.waitForCommand(cleanupTimeout)
		ticket := (&admission.Admitter{Policy: loaded, Backends: all, Store: state.NewStore(backends.DefaultDirs())}).Admit(cmd.Context(), request, nil)
		defer ticket.Close()
		if err := cmd.Context().Err(); err != nil {
			return nil, err
		}
		d = ticket.Decision
	}
	if !d.Admitted() && o.namespace == "" && request.Spec != nil {
		if guess := likelyNamespace(request.Spec); guess != "" && guess != request.Namespace {
			cmd.PrintErrf("bulkhead: this looks like a spec from the namespace %s; if so, pass --namespace %[1]s\n", printable(guess))
		}
	}
	return &checkReport{
		Admitted: d.Admitted(), Profile: d.Profile, Backend: d.Backend.Name, Violations: orEmpty(d.Violations),
		Policy: loaded.Name(), Rule: d.Rule, Floors: orEmpty(d.Floors), Egress: d.Egress.String(),
		PassedOver: orEmpty(d.PassedOver), Waived: orEmpty(d.Waived), Changes: orEmpty(d.Changes),
	}, nil
}

func (o *checkOptions) loadPolicy() (admission.Policy, error) {
	// A draft belongs to whoever writes it, so a file that is named is not held to the shim's rule on owners.
	if path := cmp.Or(o.policy, os.Getenv(admission.PolicyEnv)); o.policy != "" || o.offline && path != "" {
		loaded, _, err := admission.ReadPolicy(path, nil)
		return loaded, err
	}
	if o.offline {
		return admission.BuiltinPolicy(nil), nil
	}
	return admission.LoadPolicy("", nil)
}

func (o *checkOptions) request(target string) (policy.Request, error) {
	request := policy.Request{Namespace: cmp.Or(o.namespace, "default"), Runtime: o.runtime}
	file := target
	if info, err := os.Stat(target); err == nil && info.IsDir() {
		file = filepath.Join(target, "config.json")
	}
	var err error
	if request.Spec, err = admission.ReadSpec(file); err != nil {
		return request, err
	}
	if request.Spec.Version == "" && request.Spec.Process == nil {
		return request, fmt.Errorf("%s is not an OCI spec; give a bundle's config.json", file)
	}
	if request.Bundle, err = filepath.Abs(filepath.Dir(file)); err != nil {
		return request, err
	}
	if resolved, err := filepath.EvalSymlinks(request.Bundle); err == nil && !o.offline {
		request.Bundle = resolved
	}
	// containerd names a bundle for its namespace and its container.
	if _, names, ok := strings.Cut(request.Bundle, "/io.containerd.runtime.v2.task/"); ok {
		namespace, id, _ := strings.Cut(names, "/")
		request.Namespace, request.ID = cmp.Or(o.namespace, namespace), id
	} else if linux := request.Spec.Linux; linux != nil {
		request.ID = linux.CgroupsPath[strings.LastIndexAny(linux.CgroupsPath, "/:")+1:]
	}
	request.ID = cmp.Or(o.id, request.ID)
	// nerdctl notes in the spec which logger it will ask for.
	if uri := request.Spec.Annotations["nerdctl/log-uri"]; strings.Contains(uri, "://") {
		request.Logs = []string{uri}
	}
	return request, nil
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
	}
	for _, v := range r.Waived {
		line("waived", "[%s]: %s", v.Check, v.Message)
	}
	for _, change := range r.Changes {
		line("change", "%s", change)
	}
}
