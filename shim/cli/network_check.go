package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
)

type networkCheckOptions struct {
	sandboxOptions
	profile, policy string
	method, tool    string
}

func networkCheckCommand(deps dependencies) *cobra.Command {
	var o networkCheckOptions
	cmd := &cobra.Command{
		Use:   "check [flags] ID|--profile NAME DEST|URL",
		Short: "Say whether a connection or an HTTP request would pass, and by which entry",
		Long: `Say whether a TCP connection would pass, and by which entry. It connects to nothing.
Given a URL, it also applies the http rules, and names the secrets that would be used.

A running sandbox's gateway resolves the name, if that is allowed, and judges its
address too. With --profile, a name is taken to have a public address.
Without a port, DEST is checked on port 443, or else on a port that allows it.` + idHelp + `

Exit status: 0 allowed, 1 blocked, 2 any error.`,
		Example: `  bulkhead network check agent https://pypi.org/simple/
  bulkhead network check --profile agent --policy new.toml github.com:22
  bulkhead network check agent --method POST https://github.com/acme/app/git-receive-pack
  bulkhead network check agent --tool get_issue https://mcp.corp.example/mcp`,
		Args:              withUsage(o.checkArgs),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			return o.run(cmd, deps, args)
		},
	}
	o.addFlags(cmd)
	cmd.Flags().StringVar(&o.profile, "profile", "", "check the profile `NAME` of a policy, and not a running sandbox")
	cmd.Flags().StringVar(&o.method, "method", "", "the request's HTTP `METHOD` (default: GET, or POST with --tool)")
	cmd.Flags().StringVar(&o.tool, "tool", "", "check a call of the MCP tool `NAME`")
	addPolicyFlag(cmd, &o.policy)
	return cmd
}

func (o *networkCheckOptions) checkArgs(_ *cobra.Command, args []string) error {
	switch {
	case o.profile == "" && o.policy != "":
		return errors.New("--policy needs --profile, since a running sandbox has rules of its own")
	case o.profile == "" && len(args) != 2, o.profile != "" && len(args) != 1:
		return errors.New("give either an ID or --profile, and then one destination")
	default:
		return nil
	}
}

func (o *networkCheckOptions) run(cmd *cobra.Command, deps dependencies, args []string) error {
	target, err := parseTarget(args[len(args)-1])
	if err != nil {
		return err
	}
	question, err := newHTTPQuestion(args[len(args)-1], o.method, o.tool)
	if err != nil {
		return usageError(cmd, err)
	}
	var report *verdictReport
	if o.profile != "" {
		report, err = o.checkProfile(deps, target, question)
	} else {
		report, err = o.checkSandbox(deps, args[0], target, question)
	}
	if err != nil {
		return err
	}

	if o.json {
		if err := printJSON(cmd.OutOrStdout(), report); err != nil {
			return err
		}
	} else {
		report.print(cmd.OutOrStdout(), target.Port == 0)
	}
	if !report.Allowed {
		return exitStatus(statusRejected)
	}
	return nil
}

// parseTarget returns a target whose Port is 0 if the text has none.
func parseTarget(text string) (egress.Target, error) {
	destination, err := parseDestination(text)
	if err != nil {
		return egress.Target{}, err
	}
	if !policy.IsHostName(destination.Name) && !destination.Prefix.IsSingleIP() {
		return egress.Target{}, fmt.Errorf("%s covers many hosts; check one name or one address", destination)
	}
	return egress.Target{Name: destination.Name, Address: destination.Prefix.Addr(), Port: destination.Port}, nil
}

func (o *networkCheckOptions) checkProfile(deps dependencies, target egress.Target, q httpQuestion) (*verdictReport, error) {
	loaded, err := (&checkOptions{policy: o.policy}).loadPolicy(deps.backends)
	if err != nil {
		return nil, err
	}
	mode, settings, err := loaded.ProfileNetwork(o.profile)
	if err != nil {
		return nil, err
	}

	judge := egress.NewOfflineJudge(egress.Rules{Enforced: mode, Network: settings})
	target = withLikelyPort(judge, target)
	verdict := judge.Connect(mode, target)

	report := newVerdictReport(target, verdict)
	if !verdict.Allowed {
		report.Fixes = profileFixes(judge, target, verdict, o.profile)
	}
	report.judgeRequest(&settings, target, q, " of profile "+o.profile)
	return report, nil
}

func (o *networkCheckOptions) checkSandbox(
	deps dependencies, id string, target egress.Target, q httpQuestion,
) (*verdictReport, error) {
	containers, err := listContainers(deps.dirs)
	if err != nil {
		return nil, err
	}
	sandbox, err := containers.find(o.namespace, id)
	if err != nil {
		return nil, err
	}
	status, err := sandbox.status()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", sandbox, err)
	}

	target = withLikelyPort(egress.NewOfflineJudge(status.Rules), target)
	response, err := control.Call(sandbox.ControlSocket(), control.Request{Check: &target}, workTimeout)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = fmt.Errorf("its shim did not answer within %s", workTimeout)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", sandbox, err)
	}

	arguments := containers.argumentsFor(sandbox)
	report := newVerdictReport(target, response.Verdict)
	if !report.Allowed {
		report.Fixes = sandboxFixes(status.Rules.Enforced, target, response.Verdict, arguments)
	}
	report.judgeRequest(&status.Rules.Network, target, q, ", and run bulkhead policy reload "+arguments)
	return report, nil
}

// withLikelyPort gives a target that has no port the one of HTTPS, unless only another port allows it.
func withLikelyPort(judge *egress.Judge, target egress.Target) egress.Target {
	if target.Port != 0 {
		return target
	}
	candidates := []uint16{httpsPort}
	seen := map[uint16]bool{0: true, httpsPort: true}
	for _, entry := range judge.Allowing() {
		if !seen[entry.Port] {
			seen[entry.Port] = true
			candidates = append(candidates, entry.Port)
		}
	}
	for _, target.Port = range candidates {
		if judge.Connect(judge.Enforced, target).Allowed {
			return target
		}
	}
	target.Port = httpsPort
	return target
}

// profileFixes says what to change in a policy to let a blocked target pass.
func profileFixes(judge *egress.Judge, target egress.Target, verdict egress.Verdict, profile string) []string {
	where := " of profile " + profile
	if verdict.Denied() {
		return []string{"remove " + control.FormatDestination(verdict.Entry.Destination) + " from network.deny" + where}
	}
	suffix := ""
	if judge.Enforced == policy.EgressNone {
		verdict = judge.Connect(policy.EgressAllowlist, target)
		suffix = `, with egress = "allowlist"`
		if verdict.Allowed {
			return []string{`set network.egress` + where + ` to "allowlist"`}
		}
	}

	fixes := []string{}
	for _, entry := range verdict.Allow {
		fixes = append(fixes, fmt.Sprintf("add %q to network.allow%s%s", entry, where, suffix))
	}
	for _, entry := range verdict.AllowPrivate {
		fixes = append(fixes, fmt.Sprintf("add %q to network.allow_private%s%s", entry, where, suffix))
	}
	return fixes
}

// sandboxFixes says how to let a blocked target pass in a running sandbox, which arguments name on a command line.
func sandboxFixes(mode policy.EgressMode, target egress.Target, verdict egress.Verdict, arguments string) []string {
	switch {
	case mode == policy.EgressNone:
		return []string{"give it a profile that allows the destination, and start the container again"}
	case verdict.Entry.Source == egress.SourceDeny:
		entry := control.FormatDestination(verdict.Entry.Destination)
		return []string{"remove " + entry + " from network.deny, and run bulkhead policy reload " + arguments}
	case verdict.Denied() && verdict.Entry.Name != "":
		verdict.Allow = []string{target.NameEntry()}
	case verdict.Denied() && target.Name == "":
		verdict.Allow = []string{target.AddressEntry()}
	}

	fixes := []string{}
	for _, grant := range control.ParseSuggestions(verdict.Allow, verdict.AllowPrivate) {
		fixes = append(fixes, allowCommandFor(arguments, grant))
	}
	return fixes
}

// verdictReport is the output of network check --json.
type verdictReport struct {
	Allowed     bool   `json:"allowed"`
	Destination string `json:"destination"`
	Reason      string `json:"reason"`
	// Entry and Source are empty if the mode decided, or if no entry covers the destination.
	Entry  string   `json:"entry,omitempty"`
	Source string   `json:"source,omitempty"`
	Fixes  []string `json:"fixes"`
	requestReport
}

func newVerdictReport(target egress.Target, verdict egress.Verdict) *verdictReport {
	report := &verdictReport{
		Allowed:     verdict.Allowed,
		Destination: target.NameEntry(),
		Reason:      verdict.Reason,
		Source:      verdict.Entry.Source,
		Fixes:       []string{},
	}
	report.Secrets = []string{}
	if target.Name == "" {
		report.Destination = target.AddressEntry()
	}
	if report.Source != "" {
		report.Entry = control.FormatDestination(verdict.Entry.Destination)
	}
	return report
}

func (r *verdictReport) print(w io.Writer, portIsAssumed bool) {
	word := "blocked"
	if r.WouldBlock {
		word = "allowed only by audit mode"
	} else if r.Allowed {
		word = "allowed"
	}
	fmt.Fprintf(w, "%s is %s: %s\n", printable(r.subject()), word, printable(r.Reason))
	if portIsAssumed {
		port := r.Destination[strings.LastIndexByte(r.Destination, ':')+1:]
		fmt.Fprintf(w, "  note: no port was given, so port %s was checked\n", port)
	}
	for _, note := range r.notes {
		fmt.Fprintln(w, "  note:", printable(note))
	}
	for _, fix := range r.Fixes {
		fmt.Fprintln(w, "  fix:", printable(fix))
	}
}
