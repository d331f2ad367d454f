package helper

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
)

// ends holds one side's ends of a transport. With ipc.Socket both are the same file. With ipc.Stdin, reports is nil.
type ends struct {
	config, reports *os.File
}

// close may be called more than once.
func (e ends) close() {
	_ = e.config.Close()
	_ = e.reports.Close()
}

func openTransport(transport ipc.Transport) (shim, helper ends, err error) {
	switch transport {
	case ipc.Stdin:
		helper.config, shim.config, err = os.Pipe()
		return shim, helper, err

	case ipc.Stdio:
		helper.config, shim.config, err = os.Pipe()
		if err != nil {
			return ends{}, ends{}, err
		}
		shim.reports, helper.reports, err = os.Pipe()
		if err != nil {
			shim.close()
			helper.close()
			return ends{}, ends{}, err
		}
		return shim, helper, nil

	case ipc.Socket:
		shimEnd, helperEnd, err := SocketPair()
		return ends{config: shimEnd, reports: shimEnd}, ends{config: helperEnd, reports: helperEnd}, err

	default:
		return ends{}, ends{}, fmt.Errorf("unknown transport %d", transport)
	}
}

// SocketPair returns two connected Unix stream sockets that support deadlines. Pass helperEnd in [Spec.Files].
func SocketPair() (shimEnd, helperEnd *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "helper"), os.NewFile(uintptr(fds[1]), "shim"), nil
}
