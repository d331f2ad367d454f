// Package task is containerd's task API over any backend. It owns the states
// of containers and processes, the order of their events, and their audit records.
package task

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/events"
)

// Every call to a backend has one of these deadlines.
const (
	// setUpTimeout covers the hooks that wire a network, and the boot of a sandbox.
	setUpTimeout = 5 * time.Minute
	callTimeout  = 30 * time.Second
)

// A shim with no container ends by itself, even while containerd is connected:
// that sends no Shutdown after a Create or a Delete that its client cancelled.
const (
	createTimeout   = 2 * time.Minute
	shutdownTimeout = 5 * time.Second
)

// Config is what a Service needs.
type Config struct {
	// Containerd is the daemon's address, and Socket the shim's.
	Containerd, Socket string
	Namespace          string
	// Runtime is the name that the shim was called by.
	Runtime string
	// Sockets are containerd's and the shim's, which no workload may mount.
	Sockets  []string
	Backends []backends.Backend
	Events   *events.Publisher
	// Stop is called once, when the shim has no more to do. From its return on,
	// no new client may reach the shim.
	Stop func()
}

// Service is the tasks of one container, or of one pod.
type Service struct {
	Config

	mu sync.Mutex
	// containers has nil for one that is being created.
	containers map[string]*container
	// loggedInPod has how much of monitor.max_log each container of the pod has used, by its name.
	loggedInPod map[string]int64
	idle        *time.Timer
	stopped     bool
}

// New returns a Service with no containers.
func New(config Config) *Service {
	config.Backends = withEnforcedLimits(config.Backends)
	s := &Service{Config: config, containers: map[string]*container{}, loggedInPod: map[string]int64{}}
	s.idle = time.AfterFunc(createTimeout, func() { s.StopIfIdle(context.Background()) })
	return s
}

// reserve holds a container's ID, and keeps the shim alive, while it is created.
func (s *Service) reserve(id string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped {
		return fmt.Errorf("the shim is shutting down: %w", errdefs.ErrUnavailable)
	}
	if _, taken := s.containers[id]; taken {
		return fmt.Errorf("container %s: %w", id, errdefs.ErrAlreadyExists)
	}
	s.containers[id] = nil
	s.idle.Stop()
	return nil
}

func (s *Service) add(c *container) {
	if c.pod != nil {
		c.pod.addMember(c)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.containers[c.id] = c
}

func (s *Service) remove(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if delete(s.containers, id); len(s.containers) == 0 {
		s.idle.Reset(shutdownTimeout)
	}
}

func (s *Service) container(id string) (*container, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil {
		return c, nil
	}
	return nil, fmt.Errorf("container %s: %w", id, errdefs.ErrNotFound)
}

// process returns an exec, or with no execID the container's first process.
func (s *Service) process(id, execID string) (*container, *process, error) {
	c, err := s.container(id)
	if err != nil {
		return nil, nil, err
	}
	if execID == "" {
		return c, c.init, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if p := c.execs[execID]; p != nil {
		return c, p, nil
	}
	return nil, nil, fmt.Errorf("process %s: %w", execID, errdefs.ErrNotFound)
}

// StopIfIdle ends the shim unless it has a container.
func (s *Service) StopIfIdle(ctx context.Context) {
	s.mu.Lock()
	stop := len(s.containers) == 0 && !s.stopped
	s.stopped = s.stopped || stop
	s.mu.Unlock()
	if !stop {
		return
	}
	// containerd waits 3 s for Shutdown.
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	s.Events.Flush(ctx)
	s.Stop()
}

// Shutdown follows the Delete of every container, though its pod may have others.
func (s *Service) Shutdown(ctx context.Context, _ *taskapi.ShutdownRequest) (*emptypb.Empty, error) {
	s.StopIfIdle(ctx)
	return &emptypb.Empty{}, nil
}

// Connect returns the PIDs of the shim and of the container.
func (s *Service) Connect(_ context.Context, r *taskapi.ConnectRequest) (*taskapi.ConnectResponse, error) {
	response := &taskapi.ConnectResponse{ShimPid: wire(os.Getpid())}
	if c, err := s.container(r.GetID()); err == nil {
		response.TaskPid = c.init.snapshot().pid
	}
	return response, nil
}

// wire returns a PID or an exit status as the API carries it.
func wire(n int) uint32 { return uint32(n) } //nolint:gosec // Neither is ever negative.
