// Package policy decides whether a container may run, on which backend, and
// with what changes to its spec.
//
// It makes no system calls. [Parse] reads a policy, and [Policy.Admit] turns a
// [Request] into a [Decision]. Whatever it needs to know of the node comes
// through the request's [Host]; without one it judges the spec alone.
package policy

import (
	_ "embed"
	"maps"
	"net/netip"
	"slices"
	"time"
)

// DefaultText is the built-in policy, with comments.
//
//go:embed default.toml
var DefaultText string

// DefaultAuditPath is where the audit log goes unless a policy moves it.
const DefaultAuditPath = "/var/log/bulkhead/audit.jsonl"

// The names of the built-in backends.
const (
	Runc        = "runc"
	GVisor      = "gvisor"
	Firecracker = "firecracker"
	Wasm        = "wasm"
)

// Isolation is how strongly a backend separates a workload from the node.
// A greater value is stronger.
type Isolation int

// The levels of Isolation.
const (
	IsolationContainer Isolation = iota // the node's kernel, in namespaces
	IsolationSandbox                    // a kernel or runtime in user space
	IsolationVM                         // a kernel of its own
)

var isolationNames = []string{"container", "sandbox", "vm"}

func (i Isolation) String() string { return isolationNames[i] }

// EgressMode is how much of the network a workload may reach. A greater value
// is stricter.
type EgressMode int

// The values of EgressMode.
const (
	EgressOpen EgressMode = iota
	EgressPublic
	EgressAllowlist
	EgressNone
)

var egressNames = []string{"open", "public", "allowlist", "none"}

func (m EgressMode) String() string { return egressNames[m] }

// Limits are a profile's defaults and ceilings. Zero means no limit.
type Limits struct {
	Memory   int64 // bytes
	CPUs     float64
	Pids     int64
	Disk     int64 // bytes written to the root filesystem
	Lifetime time.Duration
}

// Backend is what a policy says about one backend.
type Backend struct {
	Name      string
	Isolation Isolation
	// Path is the backend's program. Empty means the usual name, on PATH.
	Path string
	// Shim is the runtime name of another installed shim. It is empty for a
	// built-in backend.
	Shim string
	// ColdBoot keeps Firecracker from starting guests from a snapshot.
	ColdBoot bool
}

// Policy is a parsed policy file. It does not change, and is safe for
// concurrent use.
type Policy struct {
	auditPath string
	fallback  *profile
	profiles  map[string]*profile // by lower-case name
	rules     []rule
	backends  map[string]Backend
}

type profile struct {
	name string
	line int

	backends  []string
	traits    []string
	ephemeral bool
	gpu       bool
	limits    Limits
	monitor   Monitor

	egress    EgressMode
	allow     []Destination
	resolvers []netip.Addr

	auditOnly    bool
	waive        []string
	mounts       []string
	capabilities []string
	hooks        []string
	loggers      []string
	annotations  []string
}

const builtinProfile = "sandboxed"

func newProfile(name string) *profile {
	return &profile{name: name, backends: []string{GVisor, Firecracker, Wasm}}
}

// Default returns the built-in policy, the one that [DefaultText] spells out.
func Default() *Policy {
	sandboxed := newProfile(builtinProfile)
	return &Policy{
		auditPath: DefaultAuditPath,
		fallback:  sandboxed,
		profiles:  map[string]*profile{builtinProfile: sandboxed},
		backends: map[string]Backend{
			Runc:        {Name: Runc, Isolation: IsolationContainer},
			GVisor:      {Name: GVisor, Isolation: IsolationSandbox},
			Wasm:        {Name: Wasm, Isolation: IsolationSandbox},
			Firecracker: {Name: Firecracker, Isolation: IsolationVM},
		},
	}
}

// AuditPath returns the file that the audit log goes to.
func (p *Policy) AuditPath() string { return p.auditPath }

// Backend returns the settings of the named backend.
func (p *Policy) Backend(name string) (Backend, bool) {
	b, ok := p.backends[name]
	return b, ok
}

// Backends returns the backends of each profile that a workload can get, by
// the profile's name and in its order of preference.
func (p *Policy) Backends() map[string][]string {
	used := map[string][]string{p.fallback.name: slices.Clone(p.fallback.backends)}
	for _, r := range p.rules {
		used[r.profile.name] = slices.Clone(r.profile.backends)
	}
	return used
}

func (p *Policy) backendNames() []string { return slices.Sorted(maps.Keys(p.backends)) }
