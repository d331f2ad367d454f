// Package integration tests bulkhead as its users meet it: through a real containerd, with real backends. It imports
// nothing of the product.
//
// A test usually takes a host (host_test.go) for each backend (backends_test.go), and runs containers on it
// (container_test.go). When the test ends, the host checks that nothing has leaked (leaks_test.go). suite_test.go
// says how a test chooses the make targets that run it.
package integration

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

const (
	runtimeName = "io.containerd.bulkhead.v1"
	imageName   = "example.test/busybox:1"
)

var (
	// binDir has the product, and toolsDir has containerd, the runtimes and the other programs that the tests use.
	binDir   = os.Getenv("BULKHEAD_BIN")
	toolsDir = filepath.Join(binDir, "tools")
	// cgroupRoot is the parent of every cgroup that this run makes.
	cgroupRoot = os.Getenv("BULKHEAD_CGROUP")

	// The testvm script sets TESTVM in the hosts that it emulates.
	underEmulation = os.Getenv("TESTVM") != ""
	underSystemd   = os.Getenv("TESTVM") == "systemd-host"

	imageArchive = filepath.Join(os.TempDir(), "image.tar")
)

func TestMain(m *testing.M) {
	flag.Parse()
	status, err := runMain(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		status = 1
	}
	os.Exit(status)
}

func runMain(m *testing.M) (status int, err error) {
	runPattern = flag.Lookup("test.run").Value.String()
	switch {
	case flag.Lookup("test.list").Value.String() != "":
		return m.Run(), nil
	case *fillQueuesFlag != "":
		return 0, fillQueues(*fillQueuesFlag)
	case binDir == "":
		return 1, execIsolated()
	}

	if output, err := exec.Command("./mkimage", imageArchive).CombinedOutput(); err != nil {
		return 1, fmt.Errorf("mkimage: %w: %s", err, output)
	}
	if err := skipTimedShimtest(); err != nil {
		return 1, err
	}
	defer stopSharedDaemon()
	return runSelected(m)
}

// execIsolated starts this program again under the isolate script, which gives it namespaces of its own and sets
// BULKHEAD_BIN. It returns only if that fails.
func execIsolated() error {
	isolate, err := filepath.Abs("isolate")
	if err != nil {
		return err
	}
	return syscall.Exec(isolate, append([]string{isolate}, os.Args...), os.Environ())
}

// scaled returns normal, or short under -short, which the emulated hosts run with.
func scaled(normal, short int) int {
	if testing.Short() {
		return short
	}
	return normal
}
