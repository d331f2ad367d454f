package firecracker

import (
	"context"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/drain"
	"github.com/bulkhead-runtime/bulkhead/internal/terminal"
)

// process is a process in a guest. Its PID on the host is Firecracker's.
type process struct {
	machine *machine
	key     protocol.Key
	// stdio holds the backend's duplicates of the process's stdin, stdout and stderr. An element may be nil.
	stdio [3]*os.File
	// console is a socket that stands in for the pty master in the guest. Its peer is the stdin and stdout in stdio.
	console      *os.File
	terminalSize atomic.Pointer[protocol.ResizeRequest]
	// unflushed counts the output streams that may still carry output from before the process's exit.
	unflushed sync.WaitGroup

	// running is set once the agent has started the process, and stays set after its exit.
	running atomic.Bool
	// exited is closed once exit is set.
	exited chan struct{}
	exit   backends.Exit
}

func newProcess(m *machine, stdio backends.Stdio, spec *specs.Process) (*process, error) {
	p := &process{machine: m, key: m.newKey(), exited: make(chan struct{})}
	files := [3]*os.File{stdio.Stdin, stdio.Stdout, stdio.Stderr}
	if spec.Terminal {
		master, peer, err := terminal.SocketPair()
		if err != nil {
			return nil, err
		}
		defer peer.Close()
		p.console = master
		files = [3]*os.File{peer, peer, nil}
	}

	for i, file := range files {
		if file == nil {
			continue
		}
		// No other process inherits these files, so they may be made non-blocking.
		dup, err := drain.Dup(file)
		if err != nil {
			p.closeStdio()
			_ = p.console.Close()
			return nil, err
		}
		p.stdio[i] = dup
	}
	return p, nil
}

func (p *process) closeStdio() {
	for _, file := range p.stdio {
		_ = file.Close()
	}
}

// connectStdio opens a stream to the agent for each file in p.stdio, and starts to copy.
func (p *process) connectStdio(ctx context.Context) (protocol.Stdio, error) {
	var keys [3]protocol.Key
	for i, file := range p.stdio {
		if file == nil {
			continue
		}
		key, stream, err := p.machine.openStream(ctx)
		if err != nil {
			return protocol.Stdio{}, err
		}
		keys[i] = key

		if i == syscall.Stdin {
			go sendInput(stream, file)
		} else {
			p.unflushed.Add(1)
			go receiveOutput(file, stream, sync.OnceFunc(p.unflushed.Done))
		}
	}
	return protocol.Stdio{In: keys[0], Out: keys[1], Err: keys[2]}, nil
}

func sendInput(stream net.Conn, stdin *os.File) {
	defer stream.Close()
	_ = protocol.Send(stream, stdin)
	_ = stdin.Close()
	protocol.SendEnd(stream)
}

// receiveOutput calls flushed when the guest says that the process's own output is complete, and when the stream ends.
func receiveOutput(output *os.File, stream net.Conn, flushed func()) {
	protocol.Receive(output, stream, flushed)
	_ = stream.Close()
	_ = output.Close()
	flushed()
}

// awaitExit waits for the guest to report the process's exit, and for the process's output. If the call to the agent
// fails, it kills the VM, counts the process as killed, and returns false.
func (p *process) awaitExit(ctx context.Context) (exit protocol.Exit, reported bool) {
	exit, err := protocol.Wait.Call(ctx, p.machine.agent, p.key)
	if err != nil {
		// The host has lost track of the process, and only killing the VM makes sure that it has ended.
		p.machine.kill()
		exit.Status = uint8(backends.Killed)
	}
	p.exit = backends.Exit{Status: int(exit.Status), At: time.Now()}
	close(p.exited)

	p.flushOutput()
	return exit, err == nil
}

// flushOutput waits for the output that is still in flight from the guest. That can be more than a pipe holds by default,
// and the client may not be reading, so it enlarges the pipes first.
func (p *process) flushOutput() {
	_ = p.stdio[syscall.Stdin].Close()
	drain.GrowBuffer(p.stdio[syscall.Stdout])
	drain.GrowBuffer(p.stdio[syscall.Stderr])

	flushed := make(chan struct{})
	go func() {
		p.unflushed.Wait()
		close(flushed)
	}()
	select {
	case <-flushed:
	case <-time.After(p.machine.agentTimeout):
	}
}

func (p *process) Pid() int          { return p.machine.Pid() }
func (p *process) Console() *os.File { return p.console }

func (p *process) Resize(ctx context.Context, width, height uint16) error {
	p.terminalSize.Store(&protocol.ResizeRequest{Process: p.key, Width: width, Height: height})
	return p.applyTerminalSize(ctx)
}

// applyTerminalSize sends the latest size to the guest. Start calls it too, for a Resize that came before Start.
func (p *process) applyTerminalSize(ctx context.Context) error {
	size := p.terminalSize.Load()
	if size == nil || p.console == nil || !p.running.Load() {
		return nil
	}
	_, err := call(ctx, p.machine, protocol.Resize, *size)
	return err
}

func (p *process) Signal(ctx context.Context, sig syscall.Signal) error {
	return p.signal(ctx, sig, false)
}

func (p *process) signal(ctx context.Context, sig syscall.Signal, all bool) error {
	if isClosed(p.exited) {
		return os.ErrProcessDone
	}
	request := protocol.SignalRequest{Process: p.key, Signal: int(sig), All: all}
	if sig != syscall.SIGKILL {
		_, err := call(ctx, p.machine, protocol.Signal, request)
		return err
	}

	// Ask the agent to send SIGKILL, and kill the VM after the grace period. Killing the VM at once would lose the
	// container's writable layer.
	go func() { _, _ = call(context.WithoutCancel(ctx), p.machine, protocol.Signal, request) }()
	go func() {
		select {
		case <-p.exited:
		case <-time.After(p.machine.killGrace):
			p.machine.kill()
		}
	}()
	return nil
}

// execProcess is a process that Exec started.
type execProcess struct {
	*process
	// finished is closed when the process has exited and its output has been delivered.
	finished chan struct{}
}

func (p *execProcess) Wait() backends.Exit {
	<-p.finished
	return p.exit
}
