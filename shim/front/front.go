// Package front implements the shim binary that containerd runs twice for every container: with "start" to get the
// address of a running shim, and with "delete" to clean up after that shim. The long-lived shim that serves the task
// API is a separate binary, the resident.
//
// containerd waits for both runs, so the front's start-up time is added to every container. It therefore links no
// protobuf runtime and no network stack, and leaves all other work to the resident.
package front

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// Main runs the front and returns its exit status.
func Main() int {
	flags, err := invocation.Parse(invocation.FrontBinary, os.Args[1:])
	if err != nil {
		return 2 // The flag package has printed the error.
	}
	if err := run(flags); err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead:", err)
		return 1
	}
	return 0
}

func run(flags *invocation.Flags) error {
	if err := invocation.SealDescriptors(); err != nil {
		return err
	}

	switch {
	case flags.Version:
		_, err := fmt.Println(invocation.FrontBinary, invocation.Version())
		return err
	case flags.Info:
		return execResident()
	case flags.Action == "start" && flags.Namespace != "" && flags.ID != "":
		return start(flags)
	case flags.Action == "delete":
		return cleanUp(flags)
	}
	return fmt.Errorf("containerd runs this program; try ctr run --runtime %s, or bulkhead --help", invocation.RuntimeName)
}

// residentPath finds the resident in the directory of the front's real file, so PATH needs only a symlink to the front.
func residentPath() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	resident := filepath.Join(filepath.Dir(self), invocation.ResidentBinary)
	if _, err := os.Stat(resident); err != nil {
		return "", fmt.Errorf("%w; install it beside %s", err, self)
	}
	return resident, nil
}

// execResident replaces this process with the resident, and passes on its arguments.
func execResident() error {
	resident, err := residentPath()
	if err != nil {
		return err
	}
	return syscall.Exec(resident, append([]string{resident}, os.Args[1:]...), os.Environ())
}
