// Package integration tests bulkhead as its users meet it: through a real
// containerd, with real backends. It imports nothing of the product.
package integration

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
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

	queue = flag.String("queue", "", "a folder with a file RANK-NAME for each test, which several runs can share")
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
	status := runTests(m)
	stopSharedDaemon()
	os.Exit(status)
}

// runTests runs those that the flags select, or those that it can take from the queue.
func runTests(m *testing.M) (status int) {
	if *queue == "" {
		return m.Run()
	}
	entries, err := os.ReadDir(*queue)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	for _, entry := range entries {
		// Whoever removes the file has the test.
		if os.Remove(filepath.Join(*queue, entry.Name())) == nil {
			_, name, _ := strings.Cut(entry.Name(), "-")
			_ = flag.Set("test.run", "^"+name+"$")
			status = max(status, m.Run())
		}
	}
	return status
}

// count returns full, or reduced under -short, which the emulated host runs with.
func count(full, reduced int) int {
	if testing.Short() {
		return reduced
	}
	return full
}
