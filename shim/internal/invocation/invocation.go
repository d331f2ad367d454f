// Package invocation defines what the front and the resident must agree on: their names and flags, the files that they
// keep in a bundle, the descriptors that pass between them, and the resident's socket.
//
// The front links this package and must start quickly, so it imports only the standard library and x/sys.
package invocation

import (
	"flag"
	"math"
	"os"
	"runtime/debug"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	// RuntimeName is the name that bulkhead is registered under in containerd.
	RuntimeName = "io.containerd.bulkhead.v1"
	// FrontBinary is the short-lived binary that containerd runs.
	FrontBinary = "containerd-shim-bulkhead-v1"
	// ResidentBinary is the long-lived shim that the front starts.
	ResidentBinary = "bulkhead-resident"

	// ListenerFD is the descriptor on which the resident inherits its listening socket.
	ListenerFD = 3

	// RecordFile is the container's state in its bundle. It exists for as long as there is something to clean up.
	RecordFile = "bulkhead.json"
	// AddressFile holds the shim's address in a bundle. containerd 1.x reads it to reconnect after a restart.
	AddressFile = "address"
)

// version is set by the linker in a release build.
var version string

// Version returns bulkhead's version.
func Version() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// Flags is a parsed command line of the front or the resident.
type Flags struct {
	Namespace, ID, Bundle string
	// Address is the path of containerd's socket.
	Address string
	// Socket is the path of the socket that the resident serves. Only the front passes it.
	Socket string
	// Runtime is the runtime name that containerd ran the front for. Only the front passes it.
	Runtime string

	Debug, Info, Version bool
	// Action is "start" or "delete" when containerd is the caller, and "serve" when the front is.
	Action string
}

// Parse parses the arguments of the binary with the given name. args does not include argv[0].
func Parse(name string, args []string) (*Flags, error) {
	var f Flags
	set := flag.NewFlagSet(name, flag.ContinueOnError)
	set.StringVar(&f.Namespace, "namespace", "", "containerd namespace of the container")
	set.StringVar(&f.ID, "id", "", "ID of the container")
	set.StringVar(&f.Bundle, "bundle", ".", "path of the bundle")
	set.StringVar(&f.Address, "address", "", "containerd's socket")
	set.StringVar(&f.Socket, "socket", "", "socket that the resident shim serves on")
	set.StringVar(&f.Runtime, "runtime", RuntimeName, "runtime name that the shim was called by")
	set.String("publish-binary", "", "ignored: events go to TTRPC_ADDRESS")
	set.BoolVar(&f.Debug, "debug", false, "log at debug level")
	set.BoolVar(&f.Info, "info", false, "print the runtime's features as a protobuf message")
	set.BoolVar(&f.Version, "version", false, "print the version")
	set.BoolVar(&f.Version, "v", false, "print the version")

	err := set.Parse(args)
	f.Action = set.Arg(0)
	return &f, err
}

// SealDescriptors sets close-on-exec on every descriptor above stderr. Go sets it on the descriptors that it opens, but
// inherited ones would otherwise leak to child processes, and from there into containers.
func SealDescriptors() error {
	const firstFD = 3
	if err := unix.CloseRange(firstFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err == nil {
		return nil
	}

	// CLOSE_RANGE_CLOEXEC needs Linux 5.11.
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if fd, _ := strconv.Atoi(entry.Name()); fd >= firstFD {
			unix.CloseOnExec(fd)
		}
	}
	return err
}
