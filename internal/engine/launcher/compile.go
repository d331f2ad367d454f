package launcher

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/jail"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs"
)

const (
	// maxCodeSize bounds what the compiler writes.
	maxCodeSize = 512 << 20
	// maxComplaintSize bounds its error message, which the component's author has a part in.
	maxComplaintSize = 2 << 10

	compilerNamespaces = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS
)

var errTooLarge = errors.New("too large")

// boundedWriter writes up to its limit, and then fails.
type boundedWriter struct {
	to       io.Writer
	left     int
	exceeded bool
}

func (w *boundedWriter) Write(data []byte) (int, error) {
	n, err := w.to.Write(data[:min(len(data), w.left)])
	w.left -= n
	if err == nil && n < len(data) {
		w.exceeded = true
		err = errTooLarge
	}
	return n, err
}

// compile writes a component's machine code to output. The compiler is a process in a jail of its own, which has no
// file of the container's or of the cache. It reaches the launcher only through its stdio.
func compile(config *protocol.Config, host []string, component []byte, output io.Writer) error {
	var complaint strings.Builder
	code := &boundedWriter{to: output, left: maxCodeSize}
	compiler := exec.Command("/proc/self/exe", append([]string{config.Files.Scratch}, host...)...) //nolint:noctx // See below.
	compiler.Env = os.Environ()
	compiler.Stdin = bytes.NewReader(component)
	compiler.Stdout = code
	compiler.Stderr = &boundedWriter{to: &complaint, left: maxComplaintSize}
	// Its PID namespace is inside the launcher's, so it ends when the shim kills the launcher.
	compiler.SysProcAttr = &syscall.SysProcAttr{Cloneflags: compilerNamespaces, Setsid: true}

	err := compiler.Run()
	if err == nil {
		return nil
	}
	exit, _ := errors.AsType[*exec.ExitError](err)
	switch {
	case code.exceeded:
		return fmt.Errorf("the machine code of %s is over the limit of %d MiB", config.Program, maxCodeSize>>20)
	case exit != nil && exit.Sys().(syscall.WaitStatus).Signal() == unix.SIGKILL:
		return fmt.Errorf("compiling %s ran out of memory; raise the limit of the container or of its pod, "+
			"or run it once on this host with no limit, which caches it", config.Program)
	case complaint.Len() > 0:
		// The operator knows the library by its path on the host.
		message := strings.ReplaceAll(complaint.String(), protocol.Library, config.Engine)
		return fmt.Errorf("compile %s: %s", config.Program, strings.Join(strings.Fields(message), " "))
	}
	return fmt.Errorf("compile %s: %w", config.Program, err)
}

// execCompiler is the compiler's process. It enters a jail that has only the engine's directory, and returns only if it
// fails. args are the launcher's scratch directory and the start of bulkhead-component's command line.
func execCompiler(args []string) error {
	scratch := args[0]
	engine, err := engineDirIn(scratch).clone()
	if err != nil {
		return err
	}
	if err := jail.MakeMountsPrivate(); err != nil {
		return err
	}
	if err := rootfs.MountScratch(scratch); err != nil {
		return err
	}
	mountPoint := filepath.Join(scratch, protocol.EngineDir)
	if err := os.MkdirAll(mountPoint, 0o755); err != nil {
		return err
	}
	if err := engine.Attach(mountPoint); err != nil {
		return err
	}

	confined := jail.Jail{Root: scratch, User: &jail.User{IDs: jail.IDs{UID: nobody, GID: nobody}}}
	confined.Syscalls, confined.Restricted = allowedSyscalls(false)
	if err := confined.Enter(); err != nil {
		return err
	}
	return command{args: append(args[1:], protocol.CompileCommand), env: hostEnv}.exec()
}
