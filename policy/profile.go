package policy

import (
	"net/netip"
	"reflect"
	"slices"
)

// ProfileSettings is one [profiles.NAME] table of a policy, as plain data. A [Plan] carries a copy.
type ProfileSettings struct {
	Name string `json:"name"`

	// Backends are in order of preference.
	Backends  []string `json:"backends"`
	Traits    []string `json:"traits"`
	Ephemeral bool     `json:"ephemeral"`
	GPU       bool     `json:"gpu"`
	Limits    Limits   `json:"limits"`
	Monitor   Monitor  `json:"monitor"`

	// Egress, Allow and Resolvers are the table "network".
	Egress    EgressMode    `json:"egress"`
	Allow     []Destination `json:"allow"`
	Resolvers []netip.Addr  `json:"resolvers"`

	// AuditOnly is mode = "audit", which waives every check that can be waived.
	AuditOnly bool `json:"audit_only"`
	// Waive has the IDs of checks.
	Waive []string `json:"waive"`

	// Mounts is mounts.allow. Nil allows any path that is not protected, and an empty list allows none.
	Mounts []string `json:"mounts"`
	// Capabilities, Hooks, Loggers and Annotations are the "allow" lists of the tables of those names.
	Capabilities []string `json:"capabilities"`
	Hooks        []string `json:"hooks"`
	Loggers      []string `json:"loggers"`
	Annotations  []string `json:"annotations"`
}

// profile is a profile of a parsed policy.
type profile struct {
	ProfileSettings
	// line is where the policy file defines it. It is zero for the built-in profile, and for one from a plan.
	line int
}

// builtinProfile names the profile that every policy has.
const builtinProfile = "sandboxed"

func newProfile(name string) *profile {
	return &profile{ProfileSettings: ProfileSettings{Name: name, Backends: defaultBackends()}}
}

// equal reports whether two profiles have the same name and settings.
func (p *profile) equal(other *profile) bool {
	if other == nil {
		return false
	}

	// Regular expressions are compared by their text, and not by their compiled form.
	a := p.ProfileSettings
	b := other.ProfileSettings
	if !slices.Equal(patternTexts(a.Monitor.Redact), patternTexts(b.Monitor.Redact)) {
		return false
	}
	a.Monitor.Redact = nil
	b.Monitor.Redact = nil
	return reflect.DeepEqual(a, b)
}

// limitsMounts reports whether the profile admits only the host directories in mounts.allow.
func (p *profile) limitsMounts() bool { return p.Mounts != nil || floorsOf(p.Traits).listedMounts }
