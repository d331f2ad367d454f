// Package invocation is what the front binary and the resident shim must agree
// on: their flags, the files in a bundle, and which descriptors pass between them.
// The front links it, so it imports next to nothing.
package invocation

import (
	"cmp"
	"flag"
	"os"
	"runtime/debug"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	// RuntimeName is the name that bulkhead is registered under.
	RuntimeName = "io.containerd.bulkhead.v1"
	// FrontBinary is what containerd runs.
	FrontBinary = "containerd-shim-bulkhead-v1"
	// ResidentBinary is what the front starts.
	ResidentBinary = "bulkhead-resident"

	// ListenerFD is the descriptor on which the resident gets its socket.
	ListenerFD = 3

	// RecordFile is in a bundle for as long as its container needs cleaning up.
	RecordFile = "bulkhead.json"
	// AddressFile holds the shim's address. containerd 1.x reconnects through it.
	AddressFile = "address"
)

// version is set by the linker for a release.
var version string

// Version returns bulkhead's version.
func Version() string {
	if info, ok := debug.ReadBuildInfo(); version == "" && ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return cmp.Or(version, "(devel)")
}

// Flags is a command line of the shim.
type Flags struct {
	Namespace, ID, Bundle string
	// Address is containerd's socket.
	Address string
	// Socket and Runtime go from the front to the resident: the path that it
	// serves on, and the runtime name that the front was called by.
	Socket, Runtime string

	Debug, Info, Version bool
	// Action is start or delete from containerd, or serve from the front.
	Action string
}

// Parse reads a command line, without the program's name.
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

// SealDescriptors marks every descriptor above stderr close-on-exec. Go does so
// for those that it opens, but passes on whatever the process inherited.
func SealDescriptors() error {
	if unix.CloseRange(3, ^uint(0)>>32, unix.CLOSE_RANGE_CLOEXEC) == nil {
		return nil
	}
	open, err := os.ReadDir("/proc/self/fd") // before Linux 5.11
	for _, entry := range open {
		if fd, _ := strconv.Atoi(entry.Name()); fd > 2 {
			unix.CloseOnExec(fd)
		}
	}
	return err
}
