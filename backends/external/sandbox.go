package external

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/sandboxes"
)

// sandboxDir is the directory of one sandbox. It holds the external shim's sockets, and all that is needed to clean up
// after a crash.
type sandboxDir string

// sandboxDir returns the directory of a container's sandbox. It is short enough to hold a socket that is named by a
// SHA-256.
func (b *backend) sandboxDir(inst *backends.Instance) sandboxDir {
	return sandboxDir(filepath.Join(b.stateDir, sandboxes.DirName(inst, 20)))
}

// daemonAddress is a symlink to containerd's socket. A shim derives its own socket's name from the daemon's address, so
// with the real address it would take bulkhead's socket for its own.
func (d sandboxDir) daemonAddress() string { return string(d) + "/containerd.sock" }

// eventsAddress is the socket to which the external shim publishes its events.
func (d sandboxDir) eventsAddress() string { return string(d) + "/events.sock" }

// membersDir has an empty file for each container that has not been destroyed yet.
func (d sandboxDir) membersDir() string { return string(d) + "/members" }

// processesDir has an empty file named PID-STARTTIME for the external shim, and for each run of its start action. Each
// such run is a session leader. The shim and its helpers inherit that session, and no other process can join it.
func (d sandboxDir) processesDir() string { return string(d) + "/processes" }

// sandbox receives the events of one external shim, and passes each to its container.
type sandbox struct {
	events *ttrpc.Server

	mu sync.Mutex
	// containers are keyed by ID.
	containers map[string]*container
}

// newSandbox creates the sockets through which the external shim reaches containerd and this backend.
func newSandbox(dir sandboxDir, containerdAddress string) (*sandbox, error) {
	// A crashed shim may have left these behind.
	_ = os.Remove(dir.daemonAddress())
	_ = os.Remove(dir.eventsAddress())

	if containerdAddress != "" {
		if err := os.Symlink(containerdAddress, dir.daemonAddress()); err != nil {
			return nil, err
		}
	}
	s := &sandbox{containers: map[string]*container{}}
	if err := s.serveEvents(dir.eventsAddress()); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *sandbox) add(c *container) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.containers[c.inst.ID] = c
}

func (s *sandbox) remove(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.containers, id)
}

// container returns the container with an ID, or nil.
func (s *sandbox) container(id string) *container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.containers[id]
}

// joinSandbox adds a container to its sandbox, which it creates if the container is the first.
func (b *backend) joinSandbox(c *container, containerdAddress string) error {
	return b.sandboxes.Update(&c.inst, func(s *sandbox) (*sandbox, error) {
		for _, dir := range []string{c.dir.processesDir(), c.dir.membersDir()} {
			if err := os.MkdirAll(dir, 0o700); err != nil {
				return s, err
			}
		}
		if s == nil {
			created, err := newSandbox(c.dir, containerdAddress)
			if err != nil {
				return nil, err
			}
			s = created
		}

		s.add(c)
		return s, os.WriteFile(filepath.Join(c.dir.membersDir(), c.inst.ID), nil, 0o600)
	})
}

// findContainer returns a container that this process created, or nil.
func (b *backend) findContainer(inst *backends.Instance) *container {
	s := b.sandboxes.Get(inst)
	if s == nil {
		return nil
	}
	return s.container(inst.ID)
}

// leaveSandbox removes a container from its sandbox. After the last one it kills the external shim and removes the
// sandbox.
func (b *backend) leaveSandbox(dir sandboxDir, inst *backends.Instance) error {
	wasLast := b.removeMember(dir, inst)
	if !wasLast {
		return nil
	}
	if err := killShim(dir); err != nil {
		return err
	}

	// A shim from before containerd 2.3 cannot be told where to put its socket, and uses this path.
	sum := sha256.Sum256([]byte(filepath.Join(dir.daemonAddress(), inst.Namespace, inst.SandboxID)))
	_ = os.Remove(fmt.Sprintf("/run/containerd/s/%x", sum))
	return os.RemoveAll(string(dir))
}

// removeMember reports whether the container was the sandbox's last. The files decide that, and not the table, because
// after a crash each container is destroyed by a process of its own.
func (b *backend) removeMember(dir sandboxDir, inst *backends.Instance) (wasLast bool) {
	_ = b.sandboxes.Update(inst, func(s *sandbox) (*sandbox, error) {
		_ = os.Remove(filepath.Join(dir.membersDir(), inst.ID))
		// rmdir(2) fails with ENOTEMPTY while another container is left.
		err := unix.Rmdir(dir.membersDir())
		wasLast = err == nil || errors.Is(err, fs.ErrNotExist)

		if s == nil {
			return nil, nil
		}
		s.remove(inst.ID)
		if !wasLast {
			return s, nil
		}
		_ = s.events.Close()
		return nil, nil
	})
	return wasLast
}
