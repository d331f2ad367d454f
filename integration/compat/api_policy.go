package main

import (
	"io/fs"
	"net/netip"
	"regexp"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// The names that package policy exported.

var policyConstants = []releasedConstant{
	constant[string](policy.ActionDeny, "deny"),
	constant[string](policy.ActionKill, "kill"),
	constant[string](policy.ActionLog, "log"),
	constant[string](policy.AnnotationBackend, "io.bulkhead.backend"),
	constant[string](policy.AnnotationEgress, "io.bulkhead.egress"),
	constant[string](policy.AnnotationTraits, "io.bulkhead.traits"),
	constant[string](policy.DefaultAuditPath, "/var/log/bulkhead/audit.jsonl"),
	constant[policy.EgressMode](policy.EgressAllowlist, 2),
	constant[policy.EgressMode](policy.EgressNone, 3),
	constant[policy.EgressMode](policy.EgressOpen, 0),
	constant[policy.EgressMode](policy.EgressPublic, 1),
	constant[string](policy.EventCPU, "cpu"),
	constant[string](policy.EventConnect, "connect"),
	constant[string](policy.EventEgress, "egress"),
	constant[string](policy.EventExec, "exec"),
	constant[string](policy.EventWrite, "write"),
	constant[string](policy.Firecracker, "firecracker"),
	constant[string](policy.GVisor, "gvisor"),
	constant[policy.Isolation](policy.IsolationContainer, 0),
	constant[policy.Isolation](policy.IsolationSandbox, 1),
	constant[policy.Isolation](policy.IsolationVM, 2),
	constant[int](policy.MaxAnnotations, 1024),
	constant[int](policy.MaxMounts, 2048),
	constant[int](policy.MaxPathLength, 4096),
	constant[int](policy.MaxPolicySize, 1048576),
	constant[int](policy.MaxSpecSize, 8388608),
	constant[int](policy.MaxSymlinks, 40),
	constant[int](policy.RootFS, -1),
	constant[string](policy.Runc, "runc"),
	constant[string](policy.Wasm, "wasm"),
}

func _() {
	pointsTo[string](&policy.DefaultText)
	hasType[func() []policy.Check](policy.Checks)
	hasType[func() *policy.Policy](policy.Default)
	hasType[func(specs.Mount) bool](policy.IsBind)
	hasType[func(string) bool](policy.IsHostName)
	hasType[func([]byte) (*policy.Policy, error)](policy.Parse)
	hasType[func(specs.Mount) bool](policy.ReadOnly)
	hasType[func(string, string, ...any) policy.Violation](policy.Violationf)
}

func _(v policy.Backend) {
	pointsTo[string](&v.Name)
	pointsTo[policy.Isolation](&v.Isolation)
	pointsTo[string](&v.Path)
	pointsTo[string](&v.Shim)
	pointsTo[bool](&v.ColdBoot)
	isComparable(v)
}

func _(v policy.BackendStatus) {
	pointsTo[string](&v.Problem)
	pointsTo[string](&v.Version)
	pointsTo[[]policy.EgressMode](&v.Egress)
	pointsTo[[]string](&v.Events)
}

func _(v policy.Check) {
	pointsTo[string](&v.ID)
	pointsTo[bool](&v.Waivable)
	pointsTo[string](&v.Refuses)
	isComparable(v)
}

func _(v policy.Decision) {
	pointsTo[policy.Verdict](&v.Verdict)
	pointsTo[string](&v.Profile)
	pointsTo[string](&v.Rule)
	pointsTo[[]string](&v.Traits)
	pointsTo[[]policy.Floor](&v.Floors)
	pointsTo[policy.Backend](&v.Backend)
	pointsTo[[]policy.PassedOver](&v.PassedOver)
	pointsTo[*specs.Spec](&v.Spec)
	pointsTo[string](&v.Module)
	pointsTo[bool](&v.DefaultSeccomp)
	pointsTo[policy.EgressMode](&v.Egress)
	pointsTo[policy.Network](&v.Network)
	pointsTo[policy.Monitor](&v.Monitor)
	pointsTo[bool](&v.HostNetwork)
	pointsTo[bool](&v.Ephemeral)
	pointsTo[bool](&v.GPU)
	pointsTo[policy.Limits](&v.Limits)
	_ = policy.Decision{Verdict: v.Verdict}
	hasType[func(*policy.ExecRequest) (*specs.Process, policy.Verdict)](v.AdmitExec)
	hasType[func(*specs.LinuxResources) (*specs.LinuxResources, policy.Verdict)](v.AdmitUpdate)
	hasType[func() bool](v.Admitted)
	hasType[func() string](v.Fingerprint)
	hasType[func() string](v.Refusal)
}

func _(v policy.Destination) {
	pointsTo[string](&v.Name)
	pointsTo[netip.Prefix](&v.Prefix)
	pointsTo[uint16](&v.Port)
	isComparable(v)
	hasType[func(policy.Destination) string](policy.Destination.String)
}

func _(v policy.EgressMode) {
	_ = int(v)
	hasType[func(policy.EgressMode) string](policy.EgressMode.String)
}

func _(v policy.Entry) {
	pointsTo[fs.FileMode](&v.Mode)
	pointsTo[string](&v.Target)
	isComparable(v)
}

func _(v policy.ExecRequest) {
	pointsTo[*specs.Process](&v.Process)
	pointsTo[[]string](&v.Logs)
	pointsTo[*policy.Host](&v.Host)
}

func _(v policy.Floor) {
	pointsTo[string](&v.Trait)
	pointsTo[string](&v.Requires)
	isComparable(v)
}

func _(v policy.Host) {
	pointsTo[func(mount int) (policy.Source, error)](&v.Source)
	pointsTo[func(mount int, path string) (policy.Entry, error)](&v.Entry)
	pointsTo[func(mount int, path string) string](&v.Interpreter)
	pointsTo[func(mount int, path string) bool](&v.Module)
	pointsTo[func(path string) policy.Location](&v.Locate)
	pointsTo[func(path string) (policy.Program, error)](&v.Program)
	pointsTo[func(ns specs.LinuxNamespace) (policy.Namespace, error)](&v.Namespace)
	pointsTo[func(policy.Backend) policy.BackendStatus](&v.Backend)
	pointsTo[[]policy.ProtectedPath](&v.Protected)
	pointsTo[[]string](&v.Homes)
	pointsTo[[]string](&v.SearchPath)
	pointsTo[bool](&v.GPU)
}

func _(v policy.Isolation) {
	_ = int(v)
	hasType[func(policy.Isolation) string](policy.Isolation.String)
}

func _(v policy.Limits) {
	pointsTo[int64](&v.Memory)
	pointsTo[float64](&v.CPUs)
	pointsTo[int64](&v.Pids)
	pointsTo[int64](&v.Disk)
	pointsTo[time.Duration](&v.Lifetime)
	isComparable(v)
}

func _(v policy.Location) {
	pointsTo[string](&v.Path)
	pointsTo[string](&v.Device)
	pointsTo[string](&v.Inner)
	pointsTo[string](&v.FSType)
	pointsTo[string](&v.Origin)
	isComparable(v)
}

func _(v policy.Monitor) {
	pointsTo[[]string](&v.Events)
	pointsTo[[]string](&v.Paths)
	pointsTo[[]*regexp.Regexp](&v.Redact)
	pointsTo[[]policy.MonitorRule](&v.Rules)
	pointsTo[int64](&v.MaxLog)
	pointsTo[bool](&v.KillOnFlood)
	pointsTo[[]string](&v.Hidden)
	hasType[func(string) bool](v.LogsWrite)
	hasType[func(string) bool](v.Needs)
	hasType[func() bool](v.On)
	hasType[func() []string](v.Reported)
}

func _(v policy.MonitorRule) {
	pointsTo[string](&v.Name)
	pointsTo[string](&v.Event)
	pointsTo[string](&v.Action)
	pointsTo[[]string](&v.Files)
	pointsTo[[]string](&v.Args)
	pointsTo[[]policy.Destination](&v.Addresses)
	pointsTo[int64](&v.Count)
	pointsTo[time.Duration](&v.Within)
	pointsTo[float64](&v.CPUs)
	hasType[func([]string, []string, netip.AddrPort) bool](v.Matches)
}

func _(v policy.Namespace) {
	pointsTo[bool](&v.Host)
	pointsTo[[]policy.NamespaceUser](&v.Users)
}

func _(v policy.NamespaceUser) {
	pointsTo[string](&v.Namespace)
	pointsTo[string](&v.ID)
	pointsTo[string](&v.PodID)
	pointsTo[string](&v.Fingerprint)
	isComparable(v)
}

func _(v policy.Network) {
	pointsTo[policy.EgressMode](&v.Watched)
	pointsTo[[]policy.Destination](&v.Allow)
	pointsTo[[]netip.Addr](&v.Resolvers)
	pointsTo[string](&v.ResolvConf)
}

func _(v policy.ParseError) {
	pointsTo[[]policy.Problem](&v.Problems)
	hasType[func() string](v.Error)
}

func _(v policy.PassedOver) {
	pointsTo[string](&v.Backend)
	pointsTo[string](&v.Reason)
	isComparable(v)
}

func _(v policy.Policy) {
	hasType[func(*policy.Request) *policy.Decision](v.Admit)
	hasType[func() string](v.AuditPath)
	hasType[func(string) (policy.Backend, bool)](v.Backend)
	hasType[func() map[string][]string](v.Backends)
	hasType[func() []policy.Problem](v.Warnings)
}

func _(v policy.Problem) {
	pointsTo[int](&v.Line)
	pointsTo[string](&v.Message)
	isComparable(v)
	hasType[func(policy.Problem) string](policy.Problem.String)
}

func _(v policy.Program) {
	pointsTo[string](&v.Path)
	pointsTo[bool](&v.RootOnly)
	isComparable(v)
}

func _(v policy.ProtectedPath) {
	pointsTo[string](&v.Path)
	pointsTo[string](&v.What)
	isComparable(v)
}

func _(v policy.Request) {
	pointsTo[string](&v.Namespace)
	pointsTo[string](&v.ID)
	pointsTo[string](&v.Runtime)
	pointsTo[string](&v.Bundle)
	pointsTo[*specs.Spec](&v.Spec)
	pointsTo[[]string](&v.Logs)
	pointsTo[*policy.Decision](&v.Pod)
	pointsTo[*policy.Host](&v.Host)
	hasType[func() string](v.PodID)
	hasType[func(int) string](v.SourcePath)
}

func _(v policy.Source) {
	pointsTo[policy.Location](&v.Location)
	pointsTo[fs.FileMode](&v.Type)
	pointsTo[[]policy.Location](&v.Submounts)
	_ = policy.Source{Location: v.Location}
}

func _(v policy.Verdict) {
	pointsTo[[]policy.Violation](&v.Violations)
	pointsTo[[]policy.Violation](&v.Waived)
	pointsTo[[]string](&v.Changes)
	hasType[func() bool](v.Admitted)
	hasType[func() string](v.Refusal)
}

func _(v policy.Violation) {
	pointsTo[string](&v.Check)
	pointsTo[string](&v.Message)
	isComparable(v)
}
