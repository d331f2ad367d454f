package helper

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/cleanup"

	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
)

// Find returns the path of a helper program. Helpers are installed in the same directory as the running program, and
// PATH is not searched. If the program is missing, Find returns the path that it tried along with the error.
func Find(program string) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return program, err
	}
	path := filepath.Join(filepath.Dir(self), program)
	_, err = exec.LookPath(path)
	return path, err
}

// Spec describes how to start a helper. The files in it remain the caller's, who may close them once Start returns.
type Spec struct {
	// Path is the program to run. The default is what Find returns for the protocol's Program.
	Path string
	// Name is the program's name in its command line. The default is Path.
	Name string
	// Args are the arguments after the program's name.
	Args []string
	// Env is the whole environment. A helper inherits none of the shim's.
	Env []string

	// Stdin, Stdout and Stderr default to /dev/null. Leave nil those that the protocol's transport uses.
	Stdin, Stdout, Stderr *os.File
	// Console is set if Stdin is a terminal, and is its master side. The terminal becomes the helper's controlling
	// terminal, and the Process returns Console as its own.
	Console *os.File
	// Files become the helper's descriptors from 3 on, or from 4 on with [ipc.Socket].
	Files []*os.File

	// Namespaces has a CLONE_NEW* flag for each namespace to create.
	Namespaces uintptr
	// NetNS is the path of an existing network namespace to start the helper in.
	NetNS string

	// DieWithParent has the kernel kill the helper when the thread that started it exits. A change of user clears that,
	// so set it in the helper's jail too.
	DieWithParent bool

	// Record, if set, stores the helper's identity, so that the helper can be killed after the shim has crashed.
	Record func(proc.Identity) error
	// JoinCgroup, if set, moves the helper into its cgroup. It is called after Record.
	JoinCgroup func(pid int) error
}

// Start starts a helper in a new session, records it, and moves it into its cgroup. The helper then waits for
// [Process.Configure]. If Start fails, no process is left.
//
// The calling process must run containerd's reaper.
func Start[Config, Report any](protocol ipc.Protocol[Config, Report], spec Spec) (*Process[Config, Report], error) {
	if spec.Path == "" {
		path, err := Find(protocol.Program)
		if err != nil {
			return nil, fmt.Errorf("start %s, which belongs beside the shim: %w", protocol.Program, err)
		}
		spec.Path = path
	}

	shimEnds, helperEnds, err := openTransport(protocol.Transport)
	if err != nil {
		return nil, err
	}
	defer helperEnds.close()
	undo := cleanup.Make(shimEnds.close)
	defer undo.Clean()

	started, err := spawn(spec.withTransport(protocol.Transport, helperEnds))
	if err != nil {
		return nil, err
	}
	undo.Add(func() { killAndWait(started) })

	if spec.Record != nil {
		if err := spec.Record(proc.Identify(started.Pid())); err != nil {
			return nil, err
		}
	}
	if spec.JoinCgroup != nil {
		if err := spec.JoinCgroup(started.Pid()); err != nil {
			return nil, err
		}
	}
	undo.Release()
	return newProcess(started, protocol, shimEnds), nil
}

// Run starts a helper, configures it, and waits for it to exit. It kills the helper if ctx is cancelled first.
// It returns an error unless the exit status is 0. If spec.Stderr is nil, that error quotes the helper's stderr.
func Run[Config, Report any](ctx context.Context, protocol ipc.Protocol[Config, Report], spec Spec, config *Config) error {
	var stderr *os.File
	if spec.Stderr == nil {
		// Unlike a pipe, a memfd needs no goroutine to keep the helper from blocking.
		fd, err := unix.MemfdCreate("stderr", unix.MFD_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("memfd_create", err)
		}
		stderr = os.NewFile(uintptr(fd), "stderr")
		defer stderr.Close()
		spec.Stderr = stderr
	}

	process, err := Start(protocol, spec)
	if err != nil {
		return err
	}
	defer process.Close()

	// If the helper exits without reading its config, its status and stderr say more than EPIPE does.
	configErr := process.Configure(ctx, config)
	select {
	case <-process.Done():
	case <-ctx.Done():
		killAndWait(process.Process)
	}
	status := process.Wait().Status
	if status == 0 {
		return nil
	}

	err = fmt.Errorf("%s exited with status %d", protocol.Program, status)
	if output := readOutput(stderr); output != "" {
		return fmt.Errorf("%w: %s", err, output)
	}
	return errors.Join(err, configErr)
}

// readOutput returns the start of what a helper wrote to file, which may be nil.
func readOutput(file *os.File) string {
	if file == nil {
		return ""
	}
	const maxOutput = 4096
	output, _ := io.ReadAll(io.NewSectionReader(file, 0, maxOutput))
	return string(bytes.TrimSpace(output))
}

// withTransport returns a copy of s that also passes the helper's ends of the transport.
func (s Spec) withTransport(transport ipc.Transport, helperEnds ends) Spec {
	switch transport {
	case ipc.Stdin:
		s.Stdin = helperEnds.config
	case ipc.Stdio:
		s.Stdin = helperEnds.config
		s.Stdout = helperEnds.reports
	case ipc.Socket:
		s.Files = slices.Concat([]*os.File{helperEnds.config}, s.Files)
	}
	return s
}

func spawn(spec Spec) (*child.Process, error) {
	cmd := exec.Command(spec.Path, spec.Args...)
	cmd.Args[0] = cmp.Or(spec.Name, spec.Path)
	cmd.Env = append([]string{}, spec.Env...) // With a nil Env, the helper would inherit the shim's.
	cmd.ExtraFiles = spec.Files
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: spec.Namespaces, Setsid: true, Setctty: spec.Console != nil}
	if spec.DieWithParent {
		cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	}
	// A nil *os.File in these interface fields would close the descriptor instead of opening /dev/null.
	if spec.Stdin != nil {
		cmd.Stdin = spec.Stdin
	}
	if spec.Stdout != nil {
		cmd.Stdout = spec.Stdout
	}
	if spec.Stderr != nil {
		cmd.Stderr = spec.Stderr
	}

	if spec.NetNS == "" {
		return child.Start(cmd, spec.Console)
	}
	var process *child.Process
	err := netns.Do(spec.NetNS, func() (err error) {
		process, err = child.Start(cmd, spec.Console)
		return err
	})
	return process, err
}

func killAndWait(process *child.Process) {
	_ = process.Signal(context.Background(), syscall.SIGKILL)
	process.Wait()
}
