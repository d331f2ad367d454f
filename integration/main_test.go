// Package integration tests bulkhead as its users meet it: through a real
// containerd, with real backends. It imports nothing of the product.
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
	// binDir has the product, and toolsDir its peers.
	binDir   = os.Getenv("BULKHEAD_BIN")
	toolsDir = filepath.Join(binDir, "tools")
	// cgroupRoot is the parent of every cgroup that this run makes.
	cgroupRoot = os.Getenv("BULKHEAD_CGROUP")

	imageArchive = filepath.Join(os.TempDir(), "image.tar")
)

func TestMain(m *testing.M) {
	flag.Parse()
	if flag.Lookup("test.list").Value.String() != "" {
		os.Exit(m.Run())
	}
	if binDir == "" {
		// Start again in namespaces of our own.
		isolate, _ := filepath.Abs("isolate")
		fmt.Fprintln(os.Stderr, syscall.Exec(isolate, append([]string{isolate}, os.Args...), os.Environ()))
		os.Exit(1)
	}
	if out, err := exec.Command("./mkimage", imageArchive).CombinedOutput(); err != nil {
		fmt.Fprintf(os.Stderr, "mkimage: %v: %s", err, out)
		os.Exit(1)
	}
	// ctr would put a notice about cgroup v1 in the output that the tests read.
	_ = os.Setenv("CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS", "1")
	status := m.Run()
	stopSharedDaemon()
	os.Exit(status)
}

// count returns full, or reduced under -short, which the emulated host runs with.
func count(full, reduced int) int {
	if testing.Short() {
		return reduced
	}
	return full
}
