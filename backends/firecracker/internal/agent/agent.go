// Package agent runs containers with libcontainer at the host's request. It is
// all that runs in a microVM besides them, but needs no VM: it works in a
// folder, over whatever listeners it is given.
package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"

	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// Agent is the guest's side of the protocol.
type Agent struct {
	// Dir has the agent's mounts and state, and Cgroup is the parent of its containers'.
	Dir, Cgroup string

	reaper  reaper
	streams streams

	mu         sync.Mutex
	hasDisk    bool
	containers map[wire.Key]*container
	processes  map[wire.Key]*process
}

// Serve answers the host until a listener fails. The process must be PID 1 or a
// subreaper, and must run libcontainer.Init when it is started with the argument init.
func (a *Agent) Serve(ctx context.Context, calls, streams net.Listener) error {
	a.containers, a.processes = map[wire.Key]*container{}, map[wire.Key]*process{}
	if err := os.MkdirAll(a.layers(), 0o700); err != nil {
		return err
	}
	a.reaper.start()
	go a.streams.accept(streams)

	methods := map[string]ttrpc.Method{}
	wire.Ping.Serve(methods, plain(func(context.Context, wire.None) error { return nil }))
	wire.SetUp.Serve(methods, plain(a.setUp))
	wire.MountDisk.Serve(methods, plain(a.mountDisk))
	wire.Run.Serve(methods, plain(a.run))
	wire.Exec.Serve(methods, plain(a.exec))
	wire.Signal.Serve(methods, plain(a.signal))
	wire.Resize.Serve(methods, plain(a.resize))
	wire.Freeze.Serve(methods, plain(a.freeze))
	wire.Update.Serve(methods, plain(a.update))
	wire.Dial.Serve(methods, plain(a.dial))
	wire.Finish.Serve(methods, plain(a.finish))
	wire.Stats.Serve(methods, a.stats)
	wire.Wait.Serve(methods, a.wait)
	wire.WaitOOM.Serve(methods, a.waitOOM)
	server, err := ttrpc.NewServer()
	if err != nil {
		return err
	}
	server.RegisterService(wire.Service, &ttrpc.ServiceDesc{Methods: methods})
	return server.Serve(ctx, calls)
}

// plain adapts a call that has nothing to return.
func plain[Request any](call func(context.Context, Request) error) func(context.Context, Request) (wire.None, error) {
	return func(ctx context.Context, r Request) (wire.None, error) { return wire.None{}, call(ctx, r) }
}

// layers is where the disk is mounted.
func (a *Agent) layers() string { return filepath.Join(a.Dir, "layers") }

func (a *Agent) setUp(ctx context.Context, m wire.Machine) error {
	now := unix.NsecToTimespec(m.Time.UnixNano())
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	if err := reseed(m.Seed); err != nil {
		return fmt.Errorf("seed the random numbers: %w", err)
	}
	if err := a.mountDisk(ctx, m.Disk); err != nil {
		return err
	}
	return configureNetwork(m.Interfaces)
}

func (a *Agent) mountDisk(_ context.Context, device string) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.hasDisk {
		return nil
	}
	// The disk dies with the VM, so nothing on it need survive a crash.
	if err := unix.Mount(device, a.layers(), "ext4", unix.MS_NOATIME, "nobarrier,noinit_itable"); err != nil {
		return fmt.Errorf("mount %s: %w", device, err)
	}
	a.hasDisk = true
	// A snapshot's memory and its disk must agree.
	unix.Sync()
	return nil
}

func (a *Agent) container(key wire.Key) (*container, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if c := a.containers[key]; c != nil {
		return c, nil
	}
	return nil, os.ErrProcessDone
}

func (a *Agent) process(key wire.Key) (*process, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if p := a.processes[key]; p != nil {
		return p, nil
	}
	return nil, os.ErrProcessDone
}

// streams pairs the connections that the host opens with the calls that name them.
type streams struct {
	mu      sync.Mutex
	arrived map[wire.Key]chan net.Conn
}

func (s *streams) slot(key wire.Key) chan net.Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.arrived == nil {
		s.arrived = map[wire.Key]chan net.Conn{}
	}
	if s.arrived[key] == nil {
		s.arrived[key] = make(chan net.Conn, 1)
	}
	return s.arrived[key]
}

func (s *streams) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			continue
		}
		go func() {
			if key, err := wire.ReadKey(conn); err == nil {
				s.slot(key) <- conn
			} else {
				_ = conn.Close()
			}
		}()
	}
}

// take returns the stream with the given key, or nil for none.
func (s *streams) take(ctx context.Context, key wire.Key) (net.Conn, error) {
	if key == 0 {
		return nil, nil
	}
	select {
	case conn := <-s.slot(key):
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.arrived, key)
		return conn, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
