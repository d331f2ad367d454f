package external

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"

	eventtypes "github.com/containerd/containerd/api/events"
	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/listen"
)

// sandbox is a pod, or a container that is in none. Its folder has the other
// shim's sockets, and a file for each container that has yet to be destroyed.
type sandbox struct {
	events *ttrpc.Server
	// containers are by ID.
	containers sync.Map
}

// sandboxDir is short enough for a socket that is named by a SHA-256.
func sandboxDir(inst *backends.Instance) string {
	sum := sha256.Sum256([]byte(inst.Namespace + "/" + inst.SandboxID))
	return fmt.Sprintf("%s/.shims/%x", backends.RunDir, sum[:10])
}

// A shim names its socket for the daemon's address, so given the real one it would take bulkhead's for its own.
func daemonAddress(dir string) string { return dir + "/containerd.sock" }
func eventsAddress(dir string) string { return dir + "/events.sock" }
func membersDir(dir string) string    { return dir + "/members" }

func (b *backend) join(c *container, containerd string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	dir := sandboxDir(&c.inst)
	for _, subdir := range []string{processesDir(dir), membersDir(dir)} {
		if err := os.MkdirAll(subdir, 0o700); err != nil {
			return err
		}
	}
	s := b.sandboxes[dir]
	if s == nil {
		_, _ = os.Remove(daemonAddress(dir)), os.Remove(eventsAddress(dir))
		if containerd != "" {
			if err := os.Symlink(containerd, daemonAddress(dir)); err != nil {
				return err
			}
		}
		s = &sandbox{}
		if err := s.serveEvents(eventsAddress(dir)); err != nil {
			return err
		}
		b.sandboxes[dir] = s
	}
	s.containers.Store(c.inst.ID, c)
	return os.WriteFile(filepath.Join(membersDir(dir), c.inst.ID), nil, 0o600)
}

func (b *backend) find(inst *backends.Instance) *container {
	b.mu.Lock()
	defer b.mu.Unlock()
	if s := b.sandboxes[sandboxDir(inst)]; s != nil {
		return s.container(inst.ID)
	}
	return nil
}

func (s *sandbox) container(id string) *container {
	found, _ := s.containers.Load(id)
	c, _ := found.(*container)
	return c
}

// leave takes the sandbox down if the container was its last.
func (b *backend) leave(inst *backends.Instance) error {
	if last := b.removeMember(inst); !last {
		return nil
	}
	dir := sandboxDir(inst)
	if err := killShim(dir); err != nil {
		return err
	}
	// A shim from before containerd 2.3 cannot be told where to put its socket.
	_ = os.Remove(fmt.Sprintf("/run/containerd/s/%x", sha256.Sum256([]byte(filepath.Join(daemonAddress(dir), inst.Namespace, inst.SandboxID)))))
	return os.RemoveAll(dir)
}

// removeMember reports whether the container was the sandbox's last.
func (b *backend) removeMember(inst *backends.Instance) (last bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	dir := sandboxDir(inst)
	s := b.sandboxes[dir]
	if s != nil {
		s.containers.Delete(inst.ID)
	}
	_ = os.Remove(filepath.Join(membersDir(dir), inst.ID))
	if err := unix.Rmdir(membersDir(dir)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	if s != nil {
		_ = s.events.Close()
		delete(b.sandboxes, dir)
	}
	return true
}

func (s *sandbox) serveEvents(address string) (err error) {
	if s.events, err = ttrpc.NewServer(ttrpc.WithServerHandshaker(ttrpc.UnixSocketRequireSameUser())); err != nil {
		return err
	}
	listener, err := net.Listen("unix", address)
	if err != nil {
		return err
	}
	eventsapi.RegisterTTRPCEventsService(s.events, s)
	go s.events.Serve(context.Background(), listen.Retrying(listener)) //nolint:errcheck // It ends when it is closed.
	return nil
}

// Forward takes an event of the other shim. None is passed on: the task service publishes its own.
func (s *sandbox) Forward(_ context.Context, r *eventsapi.ForwardRequest) (*emptypb.Empty, error) {
	var oom eventtypes.TaskOOM
	var exit eventtypes.TaskExit
	switch topic, event := r.GetEnvelope().GetTopic(), r.GetEnvelope().GetEvent().GetValue(); {
	case topic == "/tasks/oom" && proto.Unmarshal(event, &oom) == nil:
		if c := s.container(oom.GetContainerID()); c != nil {
			select {
			case c.oom <- struct{}{}:
			default:
			}
		}
	case topic == "/tasks/exit" && proto.Unmarshal(event, &exit) == nil && exit.GetID() == exit.GetContainerID():
		if c := s.container(exit.GetID()); c != nil {
			c.tellExit.Do(func() { close(c.exitTold) })
		}
	}
	return &emptypb.Empty{}, nil
}
