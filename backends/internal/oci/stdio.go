package oci

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"

	"github.com/containerd/console"
	gorunc "github.com/containerd/go-runc"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// IO hands a process's stdio to a runtime, in the form that go-runc asks for.
type IO struct {
	files  backends.Stdio
	null   *os.File
	socket *gorunc.Socket
}

// NewIO prepares stdio. With terminal, the runtime makes a terminal instead and sends it back.
func NewIO(files backends.Stdio, terminal bool) (*IO, error) {
	// Given no output at all, go-runc would capture it, and wait for the
	// container to close the pipe.
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	i := &IO{files: files, null: null}
	if terminal {
		if i.socket, err = gorunc.NewTempConsoleSocket(); err != nil {
			return nil, errors.Join(err, null.Close())
		}
	}
	return i, nil
}

// Set gives cmd the stdio.
func (i *IO) Set(cmd *exec.Cmd) {
	cmd.Stdin, cmd.Stdout, cmd.Stderr = cmp.Or(i.files.Stdin, i.null), cmp.Or(i.files.Stdout, i.null), cmp.Or(i.files.Stderr, i.null)
}

// Stdin returns nil: the task service has the other ends of the pipes.
func (*IO) Stdin() io.WriteCloser { return nil }

// Stdout returns nil.
func (*IO) Stdout() io.ReadCloser { return nil }

// Stderr returns nil.
func (*IO) Stderr() io.ReadCloser { return nil }

// ConsoleSocket returns where the runtime is to send the terminal, or nil.
func (i *IO) ConsoleSocket() gorunc.ConsoleSocket {
	if i.socket == nil {
		return nil
	}
	return i.socket
}

// Console returns the terminal that the runtime sent, or nil if none was asked for.
func (i *IO) Console(ctx context.Context) (*os.File, error) {
	if i.socket == nil {
		return nil, nil
	}
	defer context.AfterFunc(ctx, func() { _ = i.socket.Close() })()
	master, err := i.socket.ReceiveMaster()
	if err != nil {
		return nil, fmt.Errorf("receive the terminal: %w", err)
	}
	return Pollable(master)
}

// Close releases what NewIO opened. The process's files are their owner's to close.
func (i *IO) Close() error {
	if i.socket != nil {
		_ = i.socket.Close()
	}
	return i.null.Close()
}

// Pollable closes master, and returns it as a file that deadlines work on.
func Pollable(master console.Console) (*os.File, error) {
	defer master.Close()
	fd, err := unix.FcntlInt(master.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "console"), nil
}
