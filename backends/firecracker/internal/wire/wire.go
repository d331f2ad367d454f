// Package wire is the protocol between the shim and the agent in a microVM.
//
// The host opens every connection and the guest none, so a workload has nothing
// to connect to. Calls are ttrpc with JSON bodies; stdio and files go over
// streams of their own.
package wire

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/containerd/ttrpc"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
)

// Service names the protocol and its version. An agent of another version answers no call.
const Service = "bulkhead.agent.v1"

// The agent's vsock ports.
const (
	CallPort   = 1024
	StreamPort = 1025
)

// Key names a stream or a process in one VM. A container has the key of its
// first process. The host chooses keys; zero is none.
type Key uint64

// Method is one of the agent's calls.
type Method[Request, Response any] string

// None is an empty request or response.
type None struct{}

// The agent's calls.
const (
	Ping   Method[None, None]       = "Ping"
	SetUp  Method[Machine, None]    = "SetUp"
	Run    Method[Container, None]  = "Run"
	Exec   Method[Process, None]    = "Exec"
	Signal Method[Signalling, None] = "Signal"
	Resize Method[Size, None]       = "Resize"
	Freeze Method[Freezing, None]   = "Freeze"
	Update Method[Resources, None]  = "Update"
	Stats  Method[Key, Usage]       = "Stats"
	Dial   Method[Connection, None] = "Dial"
	// MountDisk does that part of SetUp early, so that a snapshot has it. An older agent lacks it.
	MountDisk Method[string, None] = "MountDisk"
	// Wait returns when a process has ended. The agent then forgets an exec.
	Wait Method[Key, Exit] = "Wait"
	// WaitOOM returns at a container's next OOM kill, or with false at its end.
	WaitOOM Method[Key, bool] = "WaitOOM"
	// Finish writes an ended container's layer back, and removes the container.
	Finish Method[Key, None] = "Finish"
)

// Machine is what a guest needs before its first container.
type Machine struct {
	Time time.Time
	// Seed is random bytes of the node's.
	Seed []byte
	// Disk is the device that has the writable layers.
	Disk       string
	Interfaces []netns.Interface
}

// Connection asks for a stream to be joined to a TCP port on the guest's localhost.
type Connection struct {
	Stream Key
	Port   uint16
}

// Container is a container to create and start.
type Container struct {
	Key Key
	// Pod is the container whose namespaces the spec joins wherever it gives a path.
	Pod   Key
	Spec  *specs.Spec
	Stdio Stdio
	// Files are the streams to the container's file server.
	Files []Key
	// Image is the share that has the root. If Snapshot is set, it is the same
	// root made writable, which gets the container's layer at its end.
	Image    Share
	Snapshot *Share
	// Binds has the share for each bind mount, by its index in the spec.
	Binds map[int]Share
	// Events are to be sent on EventStream, as lines of JSON.
	Events      []string
	EventStream Key
}

// Share is one tree of files that the file server has.
type Share struct {
	Index uint32
	// File is set if the tree is a single file.
	File bool
}

// Stdio has a process's streams. With a terminal, Out has all of its output.
type Stdio struct{ In, Out, Err Key }

// Process is a further process for a container.
type Process struct {
	Key, Container Key
	Spec           *specs.Process
	Stdio          Stdio
}

// Signalling signals a process, or with All its whole container.
type Signalling struct {
	Process Key
	Signal  int
	All     bool
}

// Size is that of a process's terminal.
type Size struct {
	Process       Key
	Width, Height uint16
}

// Freezing pauses or resumes a container.
type Freezing struct {
	Container Key
	Frozen    bool
}

// Resources are a container's new limits.
type Resources struct {
	Container Key
	Limits    *specs.LinuxResources
}

// Usage is what a container uses.
type Usage = cgroup.Usage

// Exit is how a process ended.
type Exit struct {
	Status uint8
	// OOM is whether its container has lost a process for lack of memory.
	OOM bool
}

// Call calls the agent. ttrpc holds a reply to 4 MiB, and no response type
// here can grow beyond the text that it is read from.
func (m Method[Request, Response]) Call(ctx context.Context, client *ttrpc.Client, request Request) (response Response, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return response, err
	}
	var reply wrapperspb.BytesValue
	if err := client.Call(ctx, Service, string(m), wrapperspb.Bytes(body), &reply); err != nil {
		return response, guestError(err)
	}
	return response, json.Unmarshal(reply.GetValue(), &response)
}

// Serve adds the agent's side of the call to methods.
func (m Method[Request, Response]) Serve(methods map[string]ttrpc.Method, handle func(context.Context, Request) (Response, error)) {
	methods[string(m)] = func(ctx context.Context, unmarshal func(any) error) (any, error) {
		var body wrapperspb.BytesValue
		var request Request
		if err := unmarshal(&body); err != nil {
			return nil, err
		}
		if err := json.Unmarshal(body.GetValue(), &request); err != nil {
			return nil, err
		}
		response, err := handle(ctx, request)
		if errors.Is(err, os.ErrProcessDone) {
			return nil, status.Error(codes.NotFound, err.Error())
		} else if err != nil {
			return nil, status.Error(codes.Unknown, err.Error())
		}
		reply, err := json.Marshal(response)
		return wrapperspb.Bytes(reply), err
	}
}

// ErrNoAnswer is the error of a call that ended without a reply from the agent.
var ErrNoAnswer = errors.New("the guest did not answer")

// guestError passes on a guest's words, made short and safe, and never its
// choice of code: containerd and its clients act on those.
func guestError(err error) error {
	answer, answered := status.FromError(err)
	switch {
	case !answered:
		return fmt.Errorf("%w: %w", ErrNoAnswer, err)
	case answer.Code() == codes.NotFound:
		return os.ErrProcessDone
	}
	return errors.New(Printable(answer.Message()))
}

// Printable returns the end of a guest's text, as one line with no control characters.
func Printable(text string) string {
	const keep = 500
	return strings.Join(strings.FieldsFunc(text[max(0, len(text)-keep):], func(r rune) bool { return r <= ' ' || r > '~' }), " ")
}

// PodShm is a tmpfs in the guest, which stands in for the /dev/shm that a pod's containers share.
const PodShm = "/dev/shm"
