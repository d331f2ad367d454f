package stdio

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/process"
	"github.com/containerd/containerd/v2/pkg/sys/reaper"
)

const (
	loggerReadyTimeout = 30 * time.Second
	// loggerGracePeriod is how long a logger gets to exit after its input ends, and again after SIGTERM.
	loggerGracePeriod = 2 * time.Second
)

// logger is a logging binary, in containerd's binary:// protocol. It reads stdout and stderr from descriptors 3 and 4,
// and closes descriptor 5 when it is ready.
type logger struct {
	// streams are the write ends of its descriptors 3 and 4.
	streams [2]*os.File
	// process is nil until the logger has started. exited is closed when it has been reaped.
	process *os.Process
	exited  chan struct{}
}

func startLogger(ctx context.Context, uri *url.URL, config Config) (*logger, error) {
	l := &logger{exited: make(chan struct{})}
	if err := l.start(ctx, uri, config); err != nil {
		l.stop()
		return nil, fmt.Errorf("start the logger %s: %w", uri.Path, err)
	}
	return l, nil
}

func (l *logger) start(ctx context.Context, uri *url.URL, config Config) error {
	cmd := process.NewBinaryCmd(uri, config.ID, config.Namespace)
	// The shim kills its own process group when it exits. The logger must survive that, to write out what it has.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}

	ready, err := l.startWithPipes(cmd)
	if err != nil {
		return err
	}
	defer ready.Close()

	if err := waitUntilReady(ctx, ready, uri.Scheme); err != nil {
		// It has had no output to write, so it needs no grace period.
		_ = syscall.Kill(-l.process.Pid, syscall.SIGKILL)
		return fmt.Errorf("it never became ready: %w", err)
	}
	return nil
}

// startWithPipes starts cmd with its three descriptors, and returns the read end of the last.
func (l *logger) startWithPipes(cmd *exec.Cmd) (ready *os.File, err error) {
	defer func() { closeFiles(cmd.ExtraFiles...) }()

	for i := range l.streams {
		reader, writer, err := os.Pipe()
		if err != nil {
			return nil, err
		}
		cmd.ExtraFiles = append(cmd.ExtraFiles, reader)
		l.streams[i] = writer
	}
	ready, readyWriter, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	cmd.ExtraFiles = append(cmd.ExtraFiles, readyWriter)

	exits, err := reaper.Default.Start(cmd)
	if err != nil {
		closeFiles(ready)
		return nil, err
	}
	l.process = cmd.Process
	go func() {
		defer close(l.exited)
		_, _ = reaper.Default.Wait(cmd, exits)
	}()
	return ready, nil
}

func waitUntilReady(ctx context.Context, ready *os.File, scheme string) error {
	ctx, cancel := context.WithTimeout(ctx, loggerReadyTimeout)
	defer cancel()
	stopWatching := context.AfterFunc(ctx, func() { _ = ready.SetReadDeadline(time.Now()) })
	defer stopWatching()

	_, err := ready.Read(make([]byte, 1))
	// A binary-v2 logger must write a byte first, so that a crash does not pass for readiness.
	if errors.Is(err, io.EOF) && scheme != "binary-v2" {
		return nil
	}
	return err
}

// stop ends the logger's input, and signals its process group if it does not exit by itself.
func (l *logger) stop() {
	closeFiles(l.streams[:]...)
	if l.process == nil {
		return
	}
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		select {
		case <-l.exited:
			return
		case <-time.After(loggerGracePeriod):
			_ = syscall.Kill(-l.process.Pid, signal)
		}
	}
}
