// Package task implements containerd's task API on top of package sandbox.
//
// It owns the state of each process, its stdio, and the order of its events. What a container may do, and what is
// written to the audit log, is decided in package sandbox.
package task

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
)

const (
	// setUpTimeout is the deadline for Create and Start. It covers the hooks that set up a network, and a VM's boot.
	setUpTimeout = 5 * time.Minute
	// flushTimeout is how long the last events may delay Shutdown. containerd waits 3 s for that call.
	flushTimeout = 2 * time.Second
)

// Publisher delivers task events to containerd, in the order of the calls to Publish.
type Publisher interface {
	// Publish queues an event, and never blocks.
	Publish(topic string, event proto.Message)
	// Flush returns when the queued events have been delivered, or when ctx is done.
	Flush(ctx context.Context)
}

// Config holds a Service's dependencies.
type Config struct {
	Sandboxes *sandbox.Manager
	Events    Publisher
	// SetBusy is called with true when the Service gets its first container, and with false when it loses its last.
	// It must not call the Service.
	SetBusy func(busy bool)
	// Stop is called once, when the shim has nothing more to do. After it returns, no new client may reach the shim.
	Stop func()
}

// Service serves the tasks of one container, or of one pod.
type Service struct {
	config Config

	mu sync.Mutex
	// containers holds nil for a container whose Create is still running.
	containers map[string]*container
	stopped    bool
}

// New returns a Service that has no containers.
func New(config Config) *Service {
	return &Service{config: config, containers: map[string]*container{}}
}

// reserveID keeps a second Create from using the ID, and keeps the shim from stopping, until removeContainer.
func (s *Service) reserveID(id string) error {
	s.mu.Lock()
	defer s.mu.Unlock()

	if s.stopped {
		return fmt.Errorf("the shim is shutting down: %w", errdefs.ErrUnavailable)
	}
	if _, taken := s.containers[id]; taken {
		return fmt.Errorf("container %s: %w", id, errdefs.ErrAlreadyExists)
	}
	s.containers[id] = nil
	if len(s.containers) == 1 {
		s.config.SetBusy(true)
	}
	return nil
}

func (s *Service) addContainer(c *container) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.containers[c.id] = c
}

func (s *Service) removeContainer(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()

	delete(s.containers, id)
	if len(s.containers) == 0 {
		s.config.SetBusy(false)
	}
}

func (s *Service) findContainer(id string) (*container, error) {
	s.mu.Lock()
	defer s.mu.Unlock()

	c := s.containers[id]
	if c == nil {
		return nil, fmt.Errorf("container %s: %w", id, errdefs.ErrNotFound)
	}
	return c, nil
}

// findProcess returns an exec, or the container's init if execID is empty.
func (s *Service) findProcess(id, execID string) (*container, *process, error) {
	c, err := s.findContainer(id)
	if err != nil {
		return nil, nil, err
	}
	if execID == "" {
		return c, c.init, nil
	}
	p, err := c.findExec(execID)
	return c, p, err
}

// StopIfIdle stops the shim, unless it has a container.
func (s *Service) StopIfIdle(ctx context.Context) {
	if !s.markStopped() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	s.config.Events.Flush(ctx)
	s.config.Stop()
}

// markStopped returns true at most once, and only while there is no container. Every later Create fails.
func (s *Service) markStopped() bool {
	s.mu.Lock()
	defer s.mu.Unlock()

	if s.stopped || len(s.containers) > 0 {
		return false
	}
	s.stopped = true
	return true
}

// Shutdown stops the shim if it has no container. containerd calls it after each Delete, even if the pod has others.
func (s *Service) Shutdown(ctx context.Context, _ *taskapi.ShutdownRequest) (*emptypb.Empty, error) {
	s.StopIfIdle(ctx)
	return &emptypb.Empty{}, nil
}

// Connect returns the PID of the shim, and that of the container if it exists.
func (s *Service) Connect(_ context.Context, r *taskapi.ConnectRequest) (*taskapi.ConnectResponse, error) {
	response := &taskapi.ConnectResponse{ShimPid: toUint32(os.Getpid())}
	if c, err := s.findContainer(r.GetID()); err == nil {
		response.TaskPid = c.init.state().pid()
	}
	return response, nil
}

// toUint32 converts a PID or an exit status to its type in the task API.
func toUint32(n int) uint32 {
	return uint32(n) //nolint:gosec // Neither is ever negative.
}
