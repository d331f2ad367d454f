package firecracker

import (
	"context"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/helper"
)

// fileStreams is the number of streams to each file server, and so the number of concurrent FUSE requests.
const fileStreams = 3

// fileServer is a bulkhead-files process. The zero value has not been started.
//
// The server exits when the guest closes a stream, or when the control socket is closed, as it is if the shim dies.
// Destroy also kills everything in the sandbox's cgroup, so the server's PID needs no record.
type fileServer struct {
	process *child.Process
	control *os.File
}

// start serves the shares to m's guest, and returns the keys of the streams. The caller must call stop even if it fails.
func (s *fileServer) start(
	ctx context.Context, m *machine, config protocol.FileServerConfig, exported *shares,
) ([]protocol.Key, error) {
	var keys []protocol.Key
	var streams []*os.File
	defer func() { closeAll(streams) }()
	for range fileStreams {
		key, conn, err := m.openStream(ctx)
		if err != nil {
			return nil, err
		}
		stream, err := conn.File()
		_ = conn.Close()
		if err != nil {
			return nil, err
		}
		streams = append(streams, stream)
		keys = append(keys, key)
	}

	config.Streams = len(streams)
	config.Shares = len(exported.trees)
	config.Control = true
	config.Anchors = exported.anchors != nil
	files := slices.Concat(streams, exported.trees)
	if config.Anchors {
		files = append(files, exported.anchors)
	}
	if err := s.startProcess(m, &config, files); err != nil {
		return nil, fmt.Errorf("start the file server: %w", err)
	}
	return keys, nil
}

// startProcess starts bulkhead-files with the given descriptors, followed by its control socket.
func (s *fileServer) startProcess(m *machine, config *protocol.FileServerConfig, files []*os.File) error {
	shimEnd, serverEnd, err := helper.SocketPair()
	if err != nil {
		return err
	}
	defer serverEnd.Close()
	s.control = shimEnd

	output, err := m.console.newWriter()
	if err != nil {
		return err
	}
	defer output.Close()

	server, err := helper.Start(protocol.FileServer, helper.Spec{
		Path:       m.install.fileServer,
		Stdout:     output,
		Stderr:     output,
		Files:      append(files, serverEnd),
		Namespaces: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWNET | syscall.CLONE_NEWIPC,
		JoinCgroup: func(pid int) error { return m.cgroup.AddPid("", pid) },
	})
	if err != nil {
		return err
	}
	defer server.Close()
	s.process = server.Process
	go func() {
		// A container cannot go on without its files, and the guest may hang on them.
		exit := server.Wait()
		if exit.Status != 0 {
			m.kill()
		}
	}()

	// This does not block. It must not be cancelled either, since a server with no config fails, and that kills the VM.
	return server.Configure(context.Background(), config)
}

// stop makes the server exit, and does not wait for that.
func (s *fileServer) stop() { _ = s.control.Close() }

// awaitExit waits for the server, which keeps the host's mounts busy until it has exited. It kills m if that takes too long.
func (s *fileServer) awaitExit(m *machine) {
	select {
	case <-s.process.Done():
	case <-time.After(m.agentTimeout):
		m.kill()
	}
}

func closeAll(files []*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}
