package oci

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"

	gorunc "github.com/containerd/go-runc"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/terminal"
)

// IO passes a process's stdio to a runtime. It implements go-runc's IO interface.
type IO struct {
	files   backends.Stdio
	devNull *os.File
	// socket is the console socket. It is nil unless the process has a terminal.
	socket *gorunc.Socket
}

// NewIO prepares a process's stdio. With withTerminal it also listens on a console socket, over which the runtime sends
// the master of the pty that it allocates. The caller must Close the IO.
func NewIO(files backends.Stdio, withTerminal bool) (*IO, error) {
	// A missing stream must be /dev/null, and not nil. If a command has no output at all, go-runc captures it in a
	// pipe, and then waits for the container to close that.
	devNull, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}

	i := &IO{files: files, devNull: devNull}
	if withTerminal {
		i.socket, err = gorunc.NewTempConsoleSocket()
		if err != nil {
			return nil, errors.Join(err, devNull.Close())
		}
	}
	return i, nil
}

// Set connects cmd to the process's stdio.
func (i *IO) Set(cmd *exec.Cmd) {
	cmd.Stdin = cmp.Or(i.files.Stdin, i.devNull)
	cmd.Stdout = cmp.Or(i.files.Stdout, i.devNull)
	cmd.Stderr = cmp.Or(i.files.Stderr, i.devNull)
}

// Stdin returns nil, because the task service holds the other end of the pipe.
func (*IO) Stdin() io.WriteCloser { return nil }

// Stdout returns nil, as Stdin does.
func (*IO) Stdout() io.ReadCloser { return nil }

// Stderr returns nil, as Stdin does.
func (*IO) Stderr() io.ReadCloser { return nil }

// ConsoleSocket returns the socket for the runtime's --console-socket, or nil if the process has no terminal.
func (i *IO) ConsoleSocket() gorunc.ConsoleSocket {
	if i.socket == nil {
		return nil // A nil pointer in the interface would not compare equal to nil.
	}
	return i.socket
}

// Console receives the pty master that the runtime sent. It returns nil if the process has no terminal.
func (i *IO) Console(ctx context.Context) (*os.File, error) {
	if i.socket == nil {
		return nil, nil
	}
	stop := context.AfterFunc(ctx, func() { _ = i.socket.Close() })
	defer stop()

	master, err := i.socket.ReceiveMaster()
	if err != nil {
		return nil, fmt.Errorf("receive the terminal: %w", err)
	}
	return terminal.Pollable(master)
}

// Close releases what NewIO opened. It leaves the process's files open, since the caller owns them.
func (i *IO) Close() error {
	if i.socket != nil {
		_ = i.socket.Close()
	}
	return i.devNull.Close()
}
