package main

import (
	"context"
	"io"
	"net/netip"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/egress"
	"github.com/bulkhead-runtime/bulkhead/backends/egress/gateway"
	"github.com/bulkhead-runtime/bulkhead/backends/external"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/files"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/vmm"
	"github.com/bulkhead-runtime/bulkhead/backends/gvisor"
	"github.com/bulkhead-runtime/bulkhead/backends/runc"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm/runner"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// The names that package backends/egress exported.

var egressConstants = []releasedConstant{
	constant[string](egress.Allowed, "allowed"),
	constant[string](egress.Blocked, "blocked"),
	constant[string](egress.NodeNamespace, "/proc/self/fd/3"),
	constant[string](egress.Program, "bulkhead-gateway"),
	constant[string](egress.SandboxNamespace, "/proc/self/fd/4"),
	constant[string](egress.Unrecorded, "unrecorded"),
	constant[string](egress.WouldBlock, "would-block"),
}

func _() {
	pointsTo[netip.Addr](&egress.Address4)
	pointsTo[netip.Addr](&egress.Address6)
	pointsTo[netip.Addr](&egress.DockerResolver)
	hasType[func(string, backends.Dialer) (io.Closer, error)](egress.ForwardLocalhost)
	hasType[func() []policy.EgressMode](egress.Modes)
	hasType[func(string) egress.ResolvConf](egress.ParseResolvConf)
	hasType[func(*policy.Decision, int, egress.ResolvConf) *egress.Orders](egress.Plan)
	hasType[func(string) string](egress.PointAtGateway)
	hasType[func(
		context.Context, *egress.Orders, int, func(backends.Identity) error, func(egress.Attempt), func(int),
	) (*egress.Gateway, error)](egress.Start)
	hasType[func(backends.Identity)](egress.Stop)
}

func _(v egress.Attempt) {
	pointsTo[string](&v.Action)
	pointsTo[string](&v.Protocol)
	pointsTo[string](&v.Name)
	pointsTo[netip.Addr](&v.Address)
	pointsTo[uint16](&v.Port)
	pointsTo[[]string](&v.Allow)
	pointsTo[string](&v.Detail)
	pointsTo[int](&v.Dropped)
}

func _(v egress.Gateway) {
	isComparable(v)
	hasType[func()](v.Wait)
}

func _(v egress.Orders) {
	pointsTo[policy.EgressMode](&v.Enforced)
	pointsTo[policy.Network](&v.Network)
	pointsTo[bool](&v.SharedStack)
	pointsTo[bool](&v.Docker)
	pointsTo[bool](&v.Count)
	pointsTo[egress.ResolvConf](&v.Conf)
	_ = egress.Orders{Network: v.Network}
}

func _(v egress.Report) {
	pointsTo[string](&v.Error)
	pointsTo[*egress.Attempt](&v.Attempt)
	pointsTo[int](&v.Blocked)
	isComparable(v)
}

func _(v egress.ResolvConf) {
	pointsTo[[]netip.Addr](&v.Servers)
	pointsTo[[]netip.Addr](&v.Behind)
	pointsTo[[]string](&v.Search)
}

// The names that package backends/egress/gateway exported.

func _() {
	hasType[func() int](gateway.Main)
}

// The names that package backends/external exported.

func _() {
	hasType[func() backends.Backend](external.New)
}

// The names that package backends/firecracker exported.

func _() {
	hasType[func() backends.Backend](firecracker.New)
}

// The names that package backends/firecracker/files exported.

func _() {
	hasType[func() int](files.Main)
}

// The names that package backends/firecracker/vmm exported.

func _() {
	hasType[func() int](vmm.Main)
}

// The names that package backends/gvisor exported.

func _() {
	hasType[func() backends.Backend](gvisor.New)
}

// The names that package backends/runc exported.

func _() {
	hasType[func() backends.Backend](runc.New)
}

// The names that package backends/wasm exported.

func _() {
	hasType[func() backends.Backend](wasm.New)
}

// The names that package backends/wasm/runner exported.

func _() {
	hasType[func() int](runner.Main)
}
