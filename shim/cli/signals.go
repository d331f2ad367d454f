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

// These are the grace periods that the commands get between a signal and the end of the process.
const (
	flushTimeout   = 500 * time.Millisecond
	cleanupTimeout = 10 * time.Second
	installTimeout = time.Minute
)

// shutdownMode says how a signal stops a command. With the zero value, the process terminates immediately.
type shutdownMode struct {
	// gracePeriod is how long the command may take to return after its context is cancelled.
	gracePeriod time.Duration
	// success makes the process exit with status 0 instead of dying by the signal.
	success bool
}

// signalHandler lets a command choose its shutdownMode, at most once.
//
// The channel has one slot, which settles the race between that choice and a signal. If the command fills it first,
// its mode applies. If a signal comes first, runUntilSignal fills it and the command's send blocks until the process
// has terminated, so the command never starts work that it could not finish.
type signalHandler chan shutdownMode

func newSignalHandler() signalHandler { return make(signalHandler, 1) }

// waitForCommand makes a signal cancel the command's context, and gives the command gracePeriod to return.
func (h signalHandler) waitForCommand(gracePeriod time.Duration) {
	h <- shutdownMode{gracePeriod: gracePeriod}
}

// exitSuccessfully is for a command such as audit --follow, for which a signal is the normal way to stop.
func (h signalHandler) exitSuccessfully() {
	h <- shutdownMode{gracePeriod: flushTimeout, success: true}
}

// runUntilSignal runs a command and returns its exit status, unless a signal terminates the process first.
func runUntilSignal(command func(context.Context, signalHandler) int) int {
	received := make(chan os.Signal, 1)
	signal.Notify(received, os.Interrupt, syscall.SIGTERM)
	// Under nohup, SIGHUP is ignored, and Notify would undo that.
	if !signal.Ignored(syscall.SIGHUP) {
		signal.Notify(received, syscall.SIGHUP)
	}
	defer signal.Stop(received)

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	handler := newSignalHandler()
	returned := make(chan int, 1)
	go func() { returned <- command(ctx, handler) }()

	var sig syscall.Signal
	select {
	case status := <-returned:
		return status
	case s := <-received:
		sig = s.(syscall.Signal)
	}

	select {
	case handler <- shutdownMode{}:
		return raise(sig) // The command has not asked for a grace period, and now it cannot.
	default:
	}

	mode := <-handler
	cancel()
	select {
	case <-returned:
	case <-time.After(mode.gracePeriod):
		if !mode.success {
			const message = "bulkhead: could not finish within %s of the signal; run bulkhead doctor\n"
			fmt.Fprintf(os.Stderr, message, mode.gracePeriod)
		}
	}
	if mode.success {
		return 0
	}
	return raise(sig)
}

// raise terminates the process by a signal's default action. Unlike an exit status, that makes a calling shell abort
// its script too. If the process was started with the signal ignored, raise returns the status that a shell would
// report for it.
func raise(sig syscall.Signal) int {
	signal.Reset(sig)

	// A signal that a thread sends to itself is delivered before the system call returns.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Tgkill(os.Getpid(), unix.Gettid(), sig)
	return 128 + int(sig)
}
