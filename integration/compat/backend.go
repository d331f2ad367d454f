package main

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// These types have the methods of the first release's interfaces, and no others. So a method that is added to one of
// those interfaces breaks this file, as it would break a backend that someone else wrote.
var (
	_ backends.Backend   = ownBackend{}
	_ backends.Reprober  = ownBackend{}
	_ backends.Sweeper   = ownBackend{}
	_ backends.Container = ownContainer{}
	_ backends.Dialer    = ownContainer{}
	_ backends.Process   = ownProcess{}
)

// ownBackend makes containers that exit at once.
type ownBackend struct{}

func (ownBackend) Name() string { return "own" }

func (ownBackend) Probe(context.Context, policy.Backend) (string, policy.BackendStatus) {
	return "/bin/true", policy.BackendStatus{Version: "1"}
}

func (ownBackend) Create(context.Context, *backends.CreateRequest) (backends.Container, error) {
	return ownContainer{}, nil
}

func (ownBackend) Destroy(context.Context, *backends.Instance) error { return nil }
func (ownBackend) Reprobe()                                          {}
func (ownBackend) Litter() []string                                  { return nil }

type ownProcess struct{}

func (ownProcess) Pid() int                                     { return 0 }
func (ownProcess) Console() *os.File                            { return nil }
func (ownProcess) Resize(context.Context, uint16, uint16) error { return nil }
func (ownProcess) Signal(context.Context, syscall.Signal) error { return nil }
func (ownProcess) Wait() backends.Exit                          { return backends.Exit{} }

type ownContainer struct{ ownProcess }

func (ownContainer) Start(context.Context) error                         { return nil }
func (ownContainer) Pause(context.Context) error                         { return nil }
func (ownContainer) Resume(context.Context) error                        { return nil }
func (ownContainer) SignalAll(context.Context, syscall.Signal) error     { return nil }
func (ownContainer) Pids(context.Context) ([]int, error)                 { return nil, nil }
func (ownContainer) Stats(context.Context) (proto.Message, error)        { return nil, errors.ErrUnsupported }
func (ownContainer) Update(context.Context, *specs.LinuxResources) error { return nil }
func (ownContainer) OOM() <-chan struct{}                                { return nil }
func (ownContainer) Spent() backends.Spent                               { return backends.Spent{} }
func (ownContainer) Dial(context.Context, uint16) (net.Conn, error) {
	return nil, errors.ErrUnsupported
}

func (ownContainer) Exec(context.Context, *specs.Process, backends.Stdio) (backends.Process, error) {
	return ownProcess{}, nil
}
