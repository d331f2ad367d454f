// Package backends is the boundary between the task service and the things
// that run containers. The service owns state, events, stdio and the audit
// log; a backend only makes, signals and removes what it is given.
//
// It is exported so that bulkhead's commands can wire the two together, not for
// other programs to implement.
package backends

import (
	"context"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// RunDir holds what lasts only as long as a container does. Each containerd
// namespace has a folder in it; names that start with a dot are the backends'.
const RunDir = "/run/bulkhead"

// Backend runs containers. Its methods are safe for concurrent use. The process
// that calls them must be a subreaper that runs containerd's reaper.
type Backend interface {
	// Name is the backend's name in a policy, or External.
	Name() string
	// Probe finds the backend's program and says what it can do on this node.
	Probe(ctx context.Context, settings policy.Backend) (program string, status policy.BackendStatus)
	// Create makes a container that waits to be started. If it fails, the
	// caller calls Destroy.
	Create(ctx context.Context, req *CreateRequest) (Container, error)
	// Destroy kills and removes whatever there is of a container. It may be
	// called at any point after a crash, by another process, and more than once.
	Destroy(ctx context.Context, inst *Instance) error
}

// External is the Name of the Backend that serves every backend with a shim of its own.
const External = "(external)"

// Reprober is a Backend whose Probe remembers what it found.
type Reprober interface {
	// Reprobe makes the next Probe find out afresh.
	Reprobe()
}

// Sweeper is a Backend that keeps files beyond the life of a container.
type Sweeper interface {
	// Litter returns the folders that a crash left half made. They hold no mount.
	Litter() []string
}

// Dialer is a sandbox's first Container, if the sandbox has a network stack of its own.
type Dialer interface {
	// Dial connects to a TCP port on the sandbox's localhost.
	Dial(ctx context.Context, port uint16) (net.Conn, error)
}

// Instance is all that Destroy needs. It is stored before Create is called, and
// later releases read it.
type Instance struct {
	Namespace string `json:"namespace"`
	ID        string `json:"id"`
	// SandboxID is the ID of the pod's first container, or else ID.
	SandboxID string `json:"sandbox_id"`
	Bundle    string `json:"bundle"`
	// Program and ProgramVersion are what Probe found.
	Program        string `json:"program"`
	ProgramVersion string `json:"program_version,omitempty"`
	CgroupsPath    string `json:"cgroups_path,omitempty"`
	SystemdCgroup  bool   `json:"systemd_cgroup,omitempty"`
	// External is whether Program is another shim.
	External bool `json:"external,omitempty"`
}

// CreateRequest is an admitted container.
type CreateRequest struct {
	Instance
	// Decision holds the spec to run. Its sources stay valid until Start returns.
	Decision *policy.Decision
	// Containerd is the address of the daemon that asked, if any.
	Containerd string
	// Stdio stays open until Start returns.
	Stdio Stdio
	// Report takes the events that the decision's Monitor asks for. They all come
	// before Wait returns, if the backend can tell.
	Report func(Event)
}

// Stdio is a process's ends of its pipes. A nil file means /dev/null. A process
// whose spec asks for a terminal has none.
type Stdio struct {
	Stdin, Stdout, Stderr *os.File
}

// Exit is how a process ended. A signal gives 128 plus its number.
type Exit struct {
	Status int
	At     time.Time
	// Reason is set if the backend knows of more than the status tells.
	Reason string
}

// Killed is the Status of a process that SIGKILL ended.
const Killed = 128 + int(syscall.SIGKILL)

// Process is a process in a container.
type Process interface {
	// Pid is a process of the node: this one, or one that stands for it.
	Pid() int
	// Console is the master side of the process's terminal, or nil. It is
	// non-blocking, and the caller closes it.
	Console() *os.File
	// Resize sets the size of the terminal.
	Resize(ctx context.Context, width, height uint16) error
	// Signal returns [os.ErrProcessDone] if the process has ended.
	Signal(ctx context.Context, sig syscall.Signal) error
	// Wait returns once the process has ended and all that it wrote is in its pipes.
	Wait() Exit
}

// Container is a container's first process, and what can be done to the whole.
type Container interface {
	Process
	Start(ctx context.Context) error
	// Exec starts a further process. Its stdio may be closed once Exec returns.
	Exec(ctx context.Context, spec *specs.Process, stdio Stdio) (Process, error)
	// SignalAll signals every process. It still works once the first has ended.
	SignalAll(ctx context.Context, sig syscall.Signal) error
	Pause(ctx context.Context) error
	Resume(ctx context.Context) error
	Update(ctx context.Context, resources *specs.LinuxResources) error
	// Pids returns the processes of the node that make up the container.
	Pids(ctx context.Context) ([]int, error)
	// Stats returns containerd's cgroup v1 or v2 metrics, whichever the node has.
	Stats(ctx context.Context) (proto.Message, error)
	// Spent is cheap, and asks nothing of the workload.
	Spent() Spent
	// OOM delivers a value when the container loses a process for lack of
	// memory. One that ended the first process is there before Wait returns.
	OOM() <-chan struct{}
}
