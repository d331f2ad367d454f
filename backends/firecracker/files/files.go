// Package files is the program that serves one container's files to its microVM.
// It gives up all of the node but those files before it reads a byte from the guest.
package files

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/fileserver"
	"github.com/bulkhead-runtime/bulkhead/internal/privilege"
)

// Main serves until a stream ends, and returns the exit status. It must be
// started in mount, PID and network namespaces of its own. The streams are the
// descriptors from 3 on, and the shares follow them. The first share is the image.
// With -control, the shim's control socket comes last.
func Main() int {
	var c config
	flag.IntVar(&c.streams, "streams", 0, "number of streams to the guest")
	flag.IntVar(&c.shares, "shares", 0, "number of trees to serve")
	flag.IntVar(&c.snapshot, "snapshot", -1, "index of the share that the writable layer is written back to")
	flag.Int64Var(&c.quota, "quota", 0, "bytes that the guest may add to that share")
	flag.BoolVar(&c.control, "control", false, "serve a control socket")
	flag.Parse()
	if err := serve(c); err != nil && !errors.Is(err, io.EOF) {
		fmt.Fprintln(os.Stderr, "bulkhead-files:", err)
		return 1
	}
	return 0
}

// config holds the flags. A shim of the first release passes only streams and shares.
type config struct {
	streams, shares int
	snapshot        int
	quota           int64
	control         bool
}

func serve(c config) error {
	const firstFD = 3
	streams, shares := c.streams, c.shares
	if os.Getpid() != 1 || streams == 0 {
		return errors.New("the shim runs this program")
	}
	maxOpen, err := raiseOpenLimit()
	if err != nil {
		return err
	}
	if err := jail(); err != nil {
		return fmt.Errorf("enter the jail: %w", err)
	}
	unix.Umask(0) // the guest has applied its own
	debug.SetGCPercent(25)
	var trees []fileserver.Share
	for i := range shares {
		share := fileserver.Share{Root: firstFD + streams + i, Static: i == 0}
		if i == c.snapshot {
			share.Quota = c.quota
		}
		trees = append(trees, share)
	}
	const spare = 64
	server, err := fileserver.New(trees, "/", maxOpen-streams-shares-spare)
	if err != nil {
		return err
	}
	ended := make(chan error, streams+1)
	if c.control {
		go func() {
			// However the socket ends, the shim has finished with the container.
			_ = server.ServeControl(os.NewFile(uintptr(firstFD+streams+shares), "control"))
			ended <- nil
		}()
	}
	for i := range streams {
		go func() { ended <- server.Serve(os.NewFile(uintptr(firstFD+i), "stream")) }()
	}
	return <-ended
}

// raiseOpenLimit returns how many descriptors the process may have. Each costs
// the node a few hundred bytes, and there is one for every file that the guest remembers.
func raiseOpenLimit() (int, error) {
	const wanted = 1 << 17
	limit := syscall.Rlimit{Cur: wanted, Max: wanted}
	if syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
			return 0, err
		}
	}
	return int(min(limit.Cur, wanted)), nil
}

// jail makes the process's own /proc/self/fd its root, so that the only paths
// left are its descriptors, and keeps only the capabilities to act on files.
func jail() error {
	for _, step := range []func() error{
		func() error { return unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, "") },
		func() error {
			return unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
		},
		func() error { return unix.Mount("/proc/self/fd", "/proc", "", unix.MS_BIND, "") },
		func() error { return unix.Chdir("/proc") },
		func() error { return unix.PivotRoot(".", ".") },
		func() error { return unix.Unmount(".", unix.MNT_DETACH) },
		func() error { return unix.Chdir("/") },
		func() error { return privilege.SetFlag(unix.PR_SET_NO_NEW_PRIVS) },
		func() error {
			return privilege.KeepOnly(1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID | 1<<unix.CAP_SETFCAP)
		},
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}
