// Command agent is PID 1 of a microVM. make guest puts it in the guest's initrd.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"time"

	"github.com/mdlayher/vsock"
	"github.com/opencontainers/runc/libcontainer"
	_ "github.com/opencontainers/runc/libcontainer/nsenter"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/agent"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

func init() {
	// libcontainer starts each container's process as this program, on its first thread.
	if len(os.Args) > 1 && os.Args[1] == "init" {
		// This thread becomes the workload, which gets the kernel's usual timers.
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(50*time.Microsecond), 0, 0, 0)
		libcontainer.Init()
	}
}

func main() {
	if os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, "agent: this program is the init of a bulkhead microVM")
		os.Exit(2)
	}
	// The kernel panics when its init exits, and that ends the VM.
	fmt.Fprintln(os.Stderr, "agent:", run())
	os.Exit(1)
}

func run() error {
	// A thread that waits for a child to start holds its processor, and the child may wait for the relay.
	runtime.GOMAXPROCS(max(2, runtime.NumCPU()))
	if err := errors.Join(mountSystem(), loadModules()); err != nil {
		return err
	}
	slackenTimers()
	// Without vsock's loopback transport, only the host can connect.
	calls, err := vsock.ListenContextID(unix.VMADDR_CID_ANY, wire.CallPort, nil)
	if err != nil {
		return err
	}
	streams, err := vsock.ListenContextID(unix.VMADDR_CID_ANY, wire.StreamPort, nil)
	if err != nil {
		return err
	}
	return (&agent.Agent{Dir: "/run"}).Serve(context.Background(), calls, streams)
}

// slackenTimers lets the kernel merge the agent's timers with its tick. Go's
// runtime sets one every 20 µs while it is busy, and each costs exits from the VM.
func slackenTimers() {
	threads, _ := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		_ = os.WriteFile("/proc/"+thread.Name()+"/timerslack_ns", fmt.Append(nil, int(4*time.Millisecond)), 0)
	}
}

func mountSystem() error {
	// pivot_root does not work on the initial root, but does on a bind of it.
	if err := errors.Join(unix.Mount("/", "/run", "", unix.MS_BIND, ""), unix.Chdir("/run"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot(".")); err != nil {
		return fmt.Errorf("leave the initial root: %w", err)
	}
	for _, m := range [][2]string{{"proc", "/proc"}, {"sysfs", "/sys"}, {"cgroup2", "/sys/fs/cgroup"}, {"devtmpfs", "/dev"}, {"tmpfs", "/run"}, {"tmpfs", wire.PodShm}} {
		if err := errors.Join(os.MkdirAll(m[1], 0o755), unix.Mount(m[0], m[1], m[0], unix.MS_NOSUID, "")); err != nil {
			return fmt.Errorf("mount %s: %w", m[1], err)
		}
	}
	// These are what containers inherit on a node that systemd runs.
	return syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 19, Max: 1 << 19})
}

// loadModules loads what a distribution's kernel does not have built in. Their names give the order.
func loadModules() error {
	modules, _ := filepath.Glob("/modules/*.ko")
	for _, path := range modules {
		image, err := os.ReadFile(path)
		if err == nil {
			err = unix.InitModule(image, "")
		}
		if err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("load %s: %w", path, err)
		}
	}
	return nil
}
