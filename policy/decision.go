package policy

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Violation is one reason to refuse.
type Violation struct {
	// Check is the ID of one of [Checks].
	Check string `json:"check"`
	// Message names the offending value and the fix. It is one line, with no
	// double quote or control character.
	Message string `json:"message"`
}

// Violationf makes a Violation whose message is safe to show, whatever a
// workload's author put in its arguments.
func Violationf(check, format string, args ...any) Violation {
	return Violation{check, safeLine(format, args...)}
}

// Verdict is the part of a decision that says yes or no.
type Verdict struct {
	// Violations refuse the request.
	Violations []Violation
	// Waived would have refused it, but for the profile's waive or audit mode.
	Waived []Violation
	// Changes describe how what runs differs from what was asked for.
	Changes []string
}

// Admitted reports whether the request may go ahead.
func (v *Verdict) Admitted() bool { return len(v.Violations) == 0 }

// maxViolations is how many violations a verdict lists in full, and how many waived ones.
const maxViolations = 100

// truncate bounds the verdict, and so its audit record.
func (v *Verdict) truncate() {
	v.Violations = truncated(v.Violations)
	v.Waived = truncated(v.Waived)
}

// truncated keeps one entry for each check past maxViolations, so that a flood of one kind cannot hide another.
func truncated(all []Violation) []Violation {
	if len(all) <= maxViolations {
		return all
	}
	kept := slices.Clone(all[:maxViolations])
	counts := map[string]int{}
	for _, v := range all[maxViolations:] {
		if counts[v.Check] == 0 {
			kept = append(kept, v)
		}
		counts[v.Check]++
	}
	for i := maxViolations; i < len(kept); i++ {
		if more := counts[kept[i].Check] - 1; more > 0 {
			kept[i].Message += fmt.Sprintf(" (and %d more of this check)", more)
		}
	}
	return kept
}

// Refusal returns the one line that tells a client of the violations.
func (v *Verdict) Refusal() string {
	const maxShown = 16
	var line strings.Builder
	line.WriteString("bulkhead: refused")
	for i, violation := range v.Violations {
		if i > 0 {
			line.WriteString(" |")
		}
		if i == maxShown {
			fmt.Fprintf(&line, " and %d more; see the audit log", len(v.Violations)-i)
			break
		}
		fmt.Fprintf(&line, " [%s]: %s", violation.Check, violation.Message)
	}
	return line.String()
}

// Floor is the minimum protection that a trait requires.
type Floor struct {
	Trait    string `json:"trait"`
	Requires string `json:"requires"`
}

// PassedOver is a backend of the profile that was not chosen, and why.
type PassedOver struct {
	Backend string `json:"backend"`
	Reason  string `json:"reason"`
}

// Decision is the answer to a [Request].
type Decision struct {
	Verdict

	Profile string
	// Rule names the rule that chose the profile. It is empty for the default profile.
	Rule   string
	Traits []string
	Floors []Floor
	// Backend has no name if none could be chosen.
	Backend Backend
	// Capabilities are those of Backend.
	Capabilities Capabilities
	PassedOver   []PassedOver

	// Spec is what the backend must run. It shares unchanged parts with the
	// request's, and is nil unless the request is admitted.
	Spec *specs.Spec
	// Module is the WebAssembly module, the component or the script that the backend is to run, by its path in the
	// container. It is empty for a Linux program, and for a pod's pause container.
	Module string
	// WasmLayer is the digest of the layer from [Host.WasmLayer], if the caller must mount that read-only at Module.
	WasmLayer string
	// DefaultSeccomp asks the caller to give Spec a default seccomp profile,
	// which depends on the host's kernel.
	DefaultSeccomp bool
	// OmittedArchitectures must be left out of that default profile. Spec's own profile already lacks them.
	OmittedArchitectures []specs.Arch

	Egress  EgressMode
	Network Network
	Monitor Monitor
	// HostNetwork is whether the spec has the host's network namespace.
	HostNetwork bool
	Ephemeral   bool
	// SharedRootfs is whether the container must at once see the changes that its client makes to its root filesystem.
	SharedRootfs bool
	// Setuid is whether the sandbox must honour setuid and setgid bits in each process that lacks no_new_privs. A pod's
	// pause container has no_new_privs, and starts the sandbox for containers that may not.
	Setuid bool
	// PodVolumes are the mounts of Spec that all containers of the pod must see as one filesystem.
	PodVolumes []PodVolume
	// ProjectedMounts are the indices in Spec of the volumes whose files the kubelet writes, such as a ConfigMap. They are
	// listed only if the sandbox can be saved.
	ProjectedMounts []int
	// Exclusive is whether mounts.exclusive applies to the sandbox. Only then are its WritablePaths listed.
	Exclusive     bool
	WritablePaths []WritablePath
	// ReadOnly has an element for each mount of Spec that mounts.readonly applies to.
	ReadOnly []ReadOnlyPaths
	// The paths in ReadOnlyInSpec must be made read-only, and Submounts must stay as they are on the host. The caller
	// does both by filling in ExtraMounts. See [Capabilities.ReadOnlyPathsAsMounts] and [Capabilities.ReadOnlyIsRecursive].
	ReadOnlyInSpec []string
	Submounts      []Submount
	// ExtraMounts are for the backend to mount among those of Spec.
	ExtraMounts []ExtraMount
	// GPU is whether the sandbox must be able to reach the host's GPUs.
	GPU    bool
	Limits Limits

	// An exec and an update are checked against these. [Plan] documents them.
	profile    *profile
	request    *Request
	protected  []ProtectedPath
	gpuDevices []DeviceNumber
}

// OnHostKernel reports whether the workload, or its engine, is an ordinary process of the host, with the host's mounts
// and network stack.
func (d *Decision) OnHostKernel() bool {
	return d.Backend.Isolation == IsolationContainer || d.Capabilities.HostKernel
}

// Fingerprint is equal for containers that have the same profile, backend, traits and egress mode, and may therefore
// share a namespace.
func (d *Decision) Fingerprint() string {
	var terms ProfileSettings
	if d.profile != nil {
		terms = d.profile.ProfileSettings
	}
	flag := func(set bool) string {
		if set {
			return "true"
		}
		return ""
	}
	entries := func(list []Destination) string { return strings.Join(mapStrings(list, Destination.String), ",") }
	proxy := ""
	if terms.Proxy != (Destination{}) {
		proxy = terms.Proxy.String()
	}

	hash := sha256.New()
	// Only what is set counts, so that a release that adds a setting still
	// agrees with the containers that an earlier one started.
	for _, term := range []struct{ name, value string }{
		{"profile", terms.Name},
		{"backend", d.Backend.Name},
		{"traits", strings.Join(d.Traits, ",")},
		{"egress", d.Egress.String()},
		{"allow", entries(terms.Allow)},
		{"waive", strings.Join(terms.Waive, ",")},
		{"capabilities", strings.Join(terms.Capabilities, ",")},
		{"audit", flag(terms.AuditOnly)},
		{"presets", strings.Join(terms.Presets, ",")},
		{"allow_private", entries(terms.AllowPrivate)},
		{"deny", entries(terms.Deny)},
		{"learn", flag(terms.Learn)},
		{"proxy", proxy},
		{"no_proxy", entries(terms.NoProxy)},
		{"proxy_auth_file", terms.ProxyAuthFile},
		{"ca_file", terms.CAFile},
		{"secrets", tablesText(terms.Secrets)},
		{"http", tablesText(terms.HTTP)},
	} {
		if term.value != "" {
			fmt.Fprintf(hash, "%s=%s\n", term.name, term.value)
		}
	}
	return hex.EncodeToString(hash.Sum(nil)[:8])
}

// tablesText returns a text that is equal for equal tables, and empty if there are none.
func tablesText[T Secret | HTTPRule](tables []T) string {
	if len(tables) == 0 {
		return ""
	}
	text, _ := json.Marshal(tables) //nolint:errchkjson // Neither type has a value that JSON cannot encode.
	return string(text)
}
