// Package resident is the shim that stays: one process for each container or
// pod, which serves containerd's task API. The front binary starts it, and also
// hands it -info and any delete that has work to do.
package resident

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/listen"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/events"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/reap"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/task"
)

// Main runs the resident shim with the given backends, and returns its exit status.
func Main(all ...backends.Backend) int {
	flags, err := invocation.Parse(invocation.ResidentBinary, os.Args[1:])
	if err != nil {
		return 2
	}
	if err := run(context.Background(), flags, all); err != nil {
		logrus.WithError(err).Error("bulkhead's shim failed")
		return 1
	}
	return 0
}

func run(ctx context.Context, flags *invocation.Flags, all []backends.Backend) error {
	// runc would take systemd's socket for containerd to be meant for the container.
	if err := errors.Join(invocation.SealDescriptors(), os.Unsetenv("NOTIFY_SOCKET"), reap.Start()); err != nil {
		return err
	}
	if flags.Debug {
		logrus.SetLevel(logrus.DebugLevel)
	}
	switch {
	case flags.Version:
		_, err := fmt.Println(invocation.ResidentBinary, invocation.Version())
		return err
	case flags.Info:
		return answer(info(os.Stdin))
	case flags.Action == "delete":
		signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE) // containerd may not be there to read
		defer invocation.RemoveDeadSocket(flags.Bundle)
		return answer(task.CleanUp(ctx, flags.Bundle, all))
	case flags.Action == "serve":
		err := serve(ctx, flags, all)
		if err == nil && unix.Getpgrp() == os.Getpid() {
			// A hook that hung is still in the group. One that meant to stay has left it.
			return unix.Kill(0, unix.SIGKILL)
		}
		return err
	}
	return errors.New(invocation.FrontBinary + " runs this program")
}

func answer(message proto.Message, err error) error {
	if err != nil {
		return err
	}
	data, err := proto.Marshal(message)
	if err == nil {
		_, err = os.Stdout.Write(data)
	}
	return err
}

func serve(ctx context.Context, flags *invocation.Flags, all []backends.Backend) error {
	logToContainerd()
	ctx = log.WithLogger(ctx, logrus.WithFields(logrus.Fields{"runtime": flags.Runtime, "namespace": flags.Namespace}))
	// The bundle may be removed before the last container of its pod is.
	bundle, _ := os.Getwd()
	if err := os.Chdir("/"); err != nil {
		return err
	}
	temp := invocation.TempDir(flags.Socket)
	if err := errors.Join(os.MkdirAll(temp, 0o711), os.Setenv("XDG_RUNTIME_DIR", temp)); err != nil {
		return err
	}
	inherited := os.NewFile(invocation.ListenerFD, "listener")
	listener, err := net.FileListener(inherited)
	if err = errors.Join(err, inherited.Close()); err != nil {
		return fmt.Errorf("take over the socket: %w", err)
	}
	server, err := ttrpc.NewServer(ttrpc.WithServerHandshaker(sameUser{}))
	if err != nil {
		return err
	}
	stopped := make(chan struct{})
	eventsAddress := os.Getenv("TTRPC_ADDRESS")
	service := task.New(task.Config{
		Namespace:  flags.Namespace,
		Runtime:    flags.Runtime,
		Sockets:    []string{flags.Address, eventsAddress, filepath.Dir(flags.Socket)},
		Containerd: flags.Address,
		Socket:     flags.Socket,
		Backends:   all,
		Events:     events.NewPublisher(eventsAddress, flags.Namespace),
		// The socket goes before Shutdown is answered, since the next shim may have the same one.
		Stop: func() {
			invocation.RemoveSocket(flags.Socket)
			close(stopped)
		},
	})
	service.Register(server)
	stopIfIdle := func() { service.StopIfIdle(ctx) }
	go whenDropped(bundle, stopIfIdle)
	failed := make(chan error, 1)
	go func() {
		failed <- server.Serve(ctx, whenDeserted(listen.Retrying(listener), stopIfIdle))
	}()

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGTERM, unix.SIGINT)
	// Start-up leaves garbage that an idle shim would never collect.
	time.AfterFunc(2*time.Second, debug.FreeOSMemory)
	for {
		select {
		case err := <-failed:
			return err
		case <-signals:
			// Running containers outlive a stop of containerd's service.
			service.StopIfIdle(ctx)
		case <-stopped:
			// Let the answer to Shutdown go out. containerd does not mind if it is lost.
			ctx, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
			defer cancel()
			_ = server.Shutdown(ctx)
			return nil
		}
	}
}

// logToContainerd sends the log to the FIFO in the bundle that containerd copies to its own.
func logToContainerd() {
	fd, err := unix.Open("log", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	logrus.SetOutput(lossyWriter(fd))
	_ = log.SetFormat(log.TextFormat)
	// So does a panic.
	_ = unix.Dup3(fd, unix.Stderr, 0)
}

// lossyWriter drops what does not fit in a FIFO. Waiting for room would stop
// the shim while containerd is away.
type lossyWriter int

func (fd lossyWriter) Write(p []byte) (int, error) {
	_, _ = unix.Write(int(fd), p)
	return len(p), nil
}
