package main

import (
	"context"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// The names that package backends exported.

var backendsConstants = []releasedConstant{
	constant[string](backends.External, "(external)"),
	constant[int](backends.Killed, 137),
	constant[string](backends.RunDir, "/run/bulkhead"),
}

func _() {
	hasType[func() []string](backends.AllEvents)
	hasType[func(int) backends.Identity](backends.Identify)
}

func _(v backends.Backend) {
	hasType[func(context.Context, *backends.CreateRequest) (backends.Container, error)](v.Create)
	hasType[func(context.Context, *backends.Instance) error](v.Destroy)
	hasType[func() string](v.Name)
	hasType[func(context.Context, policy.Backend) (string, policy.BackendStatus)](v.Probe)
}

func _(v backends.Container) {
	hasType[func() *os.File](v.Console)
	hasType[func(context.Context, *specs.Process, backends.Stdio) (backends.Process, error)](v.Exec)
	hasType[func() <-chan struct{}](v.OOM)
	hasType[func(context.Context) error](v.Pause)
	hasType[func() int](v.Pid)
	hasType[func(context.Context) ([]int, error)](v.Pids)
	hasType[func(context.Context, uint16, uint16) error](v.Resize)
	hasType[func(context.Context) error](v.Resume)
	hasType[func(context.Context, syscall.Signal) error](v.Signal)
	hasType[func(context.Context, syscall.Signal) error](v.SignalAll)
	hasType[func() backends.Spent](v.Spent)
	hasType[func(context.Context) error](v.Start)
	hasType[func(context.Context) (proto.Message, error)](v.Stats)
	hasType[func(context.Context, *specs.LinuxResources) error](v.Update)
	hasType[func() backends.Exit](v.Wait)
}

func _(v backends.CreateRequest) {
	pointsTo[backends.Instance](&v.Instance)
	pointsTo[*policy.Decision](&v.Decision)
	pointsTo[string](&v.Containerd)
	pointsTo[backends.Stdio](&v.Stdio)
	pointsTo[func(backends.Event)](&v.Report)
	_ = backends.CreateRequest{Instance: v.Instance}
}

func _(v backends.Dialer) {
	hasType[func(context.Context, uint16) (net.Conn, error)](v.Dial)
}

func _(v backends.Event) {
	pointsTo[string](&v.Kind)
	pointsTo[int](&v.Pid)
	pointsTo[int](&v.Parent)
	pointsTo[uint32](&v.UID)
	pointsTo[string](&v.Cwd)
	pointsTo[string](&v.File)
	pointsTo[string](&v.Resolved)
	pointsTo[[]string](&v.Args)
	pointsTo[netip.AddrPort](&v.Address)
	pointsTo[bool](&v.Refused)
	pointsTo[int](&v.Lost)
}

func _(v backends.Exit) {
	pointsTo[int](&v.Status)
	pointsTo[time.Time](&v.At)
	pointsTo[string](&v.Reason)
	isComparable(v)
}

func _(v backends.Identity) {
	pointsTo[int](&v.Pid)
	pointsTo[uint64](&v.Started)
	isComparable(v)
	hasType[func(backends.Identity) bool](backends.Identity.Alive)
	hasType[func(backends.Identity, syscall.Signal, time.Duration)](backends.Identity.End)
	hasType[func(backends.Identity)](backends.Identity.Kill)
	hasType[func(backends.Identity, int, backends.Identity)](backends.Identity.KillGroup)
}

func _(v backends.Instance) {
	pointsTo[string](&v.Namespace)
	pointsTo[string](&v.ID)
	pointsTo[string](&v.SandboxID)
	pointsTo[string](&v.Bundle)
	pointsTo[string](&v.Program)
	pointsTo[string](&v.ProgramVersion)
	pointsTo[string](&v.CgroupsPath)
	pointsTo[bool](&v.SystemdCgroup)
	pointsTo[bool](&v.External)
	isComparable(v)
}

func _(v backends.Process) {
	hasType[func() *os.File](v.Console)
	hasType[func() int](v.Pid)
	hasType[func(context.Context, uint16, uint16) error](v.Resize)
	hasType[func(context.Context, syscall.Signal) error](v.Signal)
	hasType[func() backends.Exit](v.Wait)
}

func _(v backends.Reprober) {
	hasType[func()](v.Reprobe)
}

func _(v backends.Spent) {
	pointsTo[uint64](&v.PeakMemory)
	pointsTo[time.Duration](&v.CPU)
	isComparable(v)
}

func _(v backends.Stdio) {
	pointsTo[*os.File](&v.Stdin)
	pointsTo[*os.File](&v.Stdout)
	pointsTo[*os.File](&v.Stderr)
	isComparable(v)
}

func _(v backends.Sweeper) {
	hasType[func() []string](v.Litter)
}
