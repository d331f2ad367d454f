package stdio

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/process"
	"github.com/containerd/containerd/v2/pkg/sys/reaper"
)

const (
	loggerReadyTimeout = 30 * time.Second
	// A logger gets this long to finish after its input ends, and again after SIGTERM.
	loggerGrace = 2 * time.Second
)

// logger is a binary:// program. It reads stdout and stderr on descriptors 3
// and 4, and closes 5 when it is ready.
type logger struct {
	process *os.Process
	streams [2]*os.File
	done    chan struct{}
}

func startLogger(ctx context.Context, uri *url.URL, config Config) (_ *logger, err error) {
	l := &logger{done: make(chan struct{})}
	cmd := process.NewBinaryCmd(uri, config.ID, config.Namespace)
	// It is not ended with the shim's other helpers, so that it can write out what it has.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	var ready *os.File
	defer func() {
		process.CloseFiles(append(cmd.ExtraFiles, ready)...)
		if err != nil {
			l.stop()
			err = fmt.Errorf("start the logger %s: %w", uri.Path, err)
		}
	}()
	for i := range l.streams {
		r, w, err := os.Pipe()
		if err != nil {
			return nil, err
		}
		cmd.ExtraFiles, l.streams[i] = append(cmd.ExtraFiles, r), w
	}
	ready, signal, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	cmd.ExtraFiles = append(cmd.ExtraFiles, signal)
	exits, err := reaper.Default.Start(cmd)
	if err != nil {
		return nil, err
	}
	l.process = cmd.Process
	go func() {
		defer close(l.done)
		_, _ = reaper.Default.Wait(cmd, exits)
	}()
	_ = signal.Close()

	ctx, cancel := context.WithTimeout(ctx, loggerReadyTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = ready.SetReadDeadline(time.Now()) })()
	// binary-v2 writes a byte first, so that a crash does not pass for readiness.
	if _, err := ready.Read(make([]byte, 1)); err != nil && (!errors.Is(err, io.EOF) || uri.Scheme == "binary-v2") {
		_ = syscall.Kill(-l.process.Pid, syscall.SIGKILL) // it has nothing to write out
		return nil, fmt.Errorf("it never became ready: %w", err)
	}
	return l, nil
}

func (l *logger) stop() {
	if l == nil {
		return
	}
	process.CloseFiles(l.streams[:]...)
	if l.process == nil {
		return
	}
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		select {
		case <-l.done:
			return
		case <-time.After(loggerGrace):
			_ = syscall.Kill(-l.process.Pid, sig)
		}
	}
}
