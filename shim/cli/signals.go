package cli

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// How long a command gets, after a signal, to reach a point where it can stop.
const (
	flushTimeout   = 500 * time.Millisecond
	cleanupTimeout = 10 * time.Second
	installTimeout = time.Minute
)

// ending is what a signal does to a command. The zero value ends it at once, wherever it is.
type ending struct {
	// timeout is how long it may take to return once its context is cancelled.
	timeout time.Duration
	// normal makes the exit status 0.
	normal bool
}

// signalHandling holds one ending: the command's, or the zero value if a signal came first. In that case the
// command's send blocks until the process has ended, so it never begins what it could not finish.
type signalHandling chan ending

func newSignalHandling() signalHandling { return make(signalHandling, 1) }

// waitForCommand makes a signal only cancel the command's context, until the command returns or timeout is over.
func (s signalHandling) waitForCommand(timeout time.Duration) { s <- ending{timeout: timeout} }

// endNormally is for a command that is meant to be ended by a signal.
func (s signalHandling) endNormally() { s <- ending{timeout: flushTimeout, normal: true} }

// untilSignal runs a command and returns its status, unless a signal ends the process first.
func untilSignal(command func(context.Context, signalHandling) int) int {
	received := make(chan os.Signal, 1)
	signal.Notify(received, os.Interrupt, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(received, syscall.SIGHUP)
	}
	defer signal.Stop(received)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	handling, returned := newSignalHandling(), make(chan int, 1)
	go func() { returned <- command(ctx, handling) }()

	var sig os.Signal
	select {
	case status := <-returned:
		return status
	case sig = <-received:
	}
	select {
	case handling <- ending{}:
	default:
		how := <-handling
		cancel()
		select {
		case <-returned:
		case <-time.After(how.timeout):
			if !how.normal {
				fmt.Fprintf(os.Stderr, "bulkhead: could not finish within %s of the signal; run bulkhead doctor\n", how.timeout)
			}
		}
		if how.normal {
			return 0
		}
	}
	return raise(sig.(syscall.Signal))
}

// raise ends the process by a signal, which tells a calling shell to stop its script too.
// If the process was started with that signal ignored, it returns the status that a shell would give.
func raise(sig syscall.Signal) int {
	signal.Reset(sig)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Tgkill(os.Getpid(), unix.Gettid(), sig)
	return 128 + int(sig)
}
