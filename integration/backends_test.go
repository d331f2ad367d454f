package integration

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

var backendsFlag = flag.String("backends", "runc,gvisor,firecracker,external",
	"the backends that the tests run on; external is the stock runc shim")

// builtInOnly holds the names of the tests that have called builtInBackendsOnly.
var builtInOnly = map[string]bool{}

// builtInBackendsOnly leaves the external backend out of a test of something that bulkhead does not do through
// another shim, such as egress rules and monitoring.
func builtInBackendsOnly(t *testing.T) { builtInOnly[topLevelName(t)] = true }

// onBackends runs a subtest for each backend that -backends names.
func onBackends(t *testing.T, test func(t *testing.T, backend string)) {
	for backend := range strings.SplitSeq(*backendsFlag, ",") {
		if backend == "external" && builtInOnly[topLevelName(t)] {
			continue
		}
		t.Run(backend, func(t *testing.T) {
			needBackend(t, backend)
			test(t, backend)
		})
	}
}

// onEachBackend runs a subtest for each backend, on a host whose default profile has the given settings.
func onEachBackend(t *testing.T, settings string, test func(t *testing.T, h *host)) {
	onEachBackendIn(t, "default", settings, test)
}

// onEachBackendIn is onEachBackend in another containerd namespace.
func onEachBackendIn(t *testing.T, namespace, settings string, test func(t *testing.T, h *host)) {
	onBackends(t, func(t *testing.T, backend string) {
		test(t, newHost(t, sharedDaemon(t), namespace).withProfile(backend, settings))
	})
}

// needBackend skips the test unless -backends names the backend, and it can run here.
func needBackend(t *testing.T, backend string) {
	t.Helper()
	if !slices.Contains(strings.Split(*backendsFlag, ","), backend) {
		t.Skipf("-backends leaves out %s", backend)
	}
	if backend != "firecracker" {
		return
	}
	if err := checkFirecracker(); err != nil {
		t.Skipf("Firecracker cannot run here: %v", err)
	}
}

// trialBootTimeout is generous: with a working KVM, the kernel reaches init in a second or two.
const trialBootTimeout = 20 * time.Second

// checkFirecracker returns the reason that Firecracker's tests cannot run on this machine, if there is one.
//
// /dev/kvm can open on a machine where no guest boots, so only a trial boot decides. The trial does not go through
// bulkhead, whose bugs must fail the tests and not skip them.
var checkFirecracker = sync.OnceValue(func() error {
	for _, program := range []string{"firecracker", "jailer"} {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("%s is not on PATH", program)
		}
	}
	if underEmulation {
		return nil // A guest must boot in the emulated host, so a failure to do so is no reason to skip.
	}
	if _, err := os.Stat(binDir + "/guest/vmlinux"); err != nil {
		return errors.New("the guest is not built; run make guest")
	}

	dir, err := os.MkdirTemp("", "trial")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	config, err := writeBareGuest(dir)
	if err != nil {
		return err
	}
	if _, err := bootBareGuest(config, trialBootTimeout); err != nil {
		return fmt.Errorf("a trial boot failed, so use make test-vm: %w", err)
	}
	return nil
})

const (
	bareGuestGreeting = "init is running"
	// bareGuestKernelArgs are those that bulkhead boots a guest with.
	bareGuestKernelArgs = "console=ttyS0 quiet reboot=k panic=-1 pci=off swiotlb=noforce cryptomgr.notests " +
		"tsc=reliable no_timer_check transparent_hugepage=madvise i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd " +
		"sysctl.vm.overcommit_memory=1"
)

// writeBareGuest writes an initrd whose init only prints, and a Firecracker config that boots the guest's kernel
// with it. It returns the config's path.
func writeBareGuest(dir string) (string, error) {
	const makeInitrd = `mkdir "$1/root"; cd "$1/root"
		printf '#!/busybox sh\necho %s\n' "$2" >init; chmod +x init
		cp "$(command -v busybox)" .
		find . | busybox cpio -o -H newc >../initrd`
	got := runCommand(nil, "sh", "-ec", makeInitrd, "sh", dir, bareGuestGreeting)
	if got.code != 0 {
		return "", fmt.Errorf("make an initrd: %s", got.stderr)
	}

	config := fmt.Sprintf(`{
		"boot-source": {"kernel_image_path": %q, "initrd_path": %q, "boot_args": %q},
		"drives": [],
		"machine-config": {"vcpu_count": %d, "mem_size_mib": 1216}
	}`, binDir+"/guest/vmlinux", dir+"/initrd", bareGuestKernelArgs, min(2, runtime.NumCPU()))
	path := filepath.Join(dir, "config.json")
	return path, os.WriteFile(path, []byte(config), 0o600)
}

// bootBareGuest runs Firecracker without bulkhead or the jailer, and returns how long the guest took to reach init.
func bootBareGuest(config string, timeout time.Duration) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, "firecracker", "--no-api", "--config-file", config)
	output, err := cmd.StdoutPipe()
	if err != nil {
		return 0, err
	}
	cmd.Stderr = cmd.Stdout

	began := time.Now()
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	defer killAndWait(cmd)

	lastLine := ""
	for console := bufio.NewScanner(output); console.Scan(); {
		lastLine = console.Text()
		if strings.Contains(lastLine, bareGuestGreeting) {
			return time.Since(began), nil
		}
	}
	if ctx.Err() != nil {
		return 0, fmt.Errorf("the guest did not reach init within %s", timeout)
	}
	return 0, fmt.Errorf("firecracker exited before the guest reached init: %s", lastLine)
}
