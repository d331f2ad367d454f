package firecracker

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/egress"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const installFirecracker = "take firecracker and jailer from https://github.com/firecracker-microvm/firecracker/releases"

// installation is the files that a VM needs, besides its container's.
type installation struct {
	firecracker, jailer, mkfs string
	vmmHelper, fileServer     string
	kernel, initrd            string
}

// findInstallation finds the rest, given Firecracker, or says how to get what is missing.
func findInstallation(firecracker string) (_ *installation, problem string) {
	self, err := os.Executable()
	if err != nil {
		return nil, err.Error()
	}
	own := filepath.Dir(self)
	i := &installation{firecracker: firecracker}
	for _, need := range []struct {
		path   *string
		places []string
		fix    string
	}{
		{&i.jailer, []string{filepath.Join(filepath.Dir(firecracker), "jailer"), "jailer"}, installFirecracker},
		{&i.mkfs, []string{"mkfs.ext4", "/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"}, "install e2fsprogs"},
		{&i.vmmHelper, []string{filepath.Join(own, "bulkhead-vmm")}, "install it with bulkhead's other programs"},
		{&i.fileServer, []string{filepath.Join(own, "bulkhead-files")}, "install it with bulkhead's other programs"},
	} {
		for _, place := range need.places {
			if *need.path, err = exec.LookPath(place); err == nil {
				break
			}
		}
		if err != nil {
			return nil, fmt.Sprintf("%s is missing; %s", need.places[0], need.fix)
		}
	}
	guests := []string{filepath.Join(own, "guest"), filepath.Join(own, "..", "lib", "bulkhead", "guest")}
	for _, dir := range guests {
		i.kernel, i.initrd = filepath.Join(dir, wire.KernelFile), filepath.Join(dir, wire.InitrdFile)
		if unix.Access(i.kernel, unix.R_OK) == nil && unix.Access(i.initrd, unix.R_OK) == nil {
			return i, ""
		}
	}
	return nil, "there is no guest kernel and agent image; run make guest, and copy bin/guest to " + guests[1]
}

func (*backend) Probe(ctx context.Context, settings policy.Backend) (string, policy.BackendStatus) {
	status := policy.BackendStatus{Egress: egress.Modes(), Events: backends.AllEvents()}
	program, problem := oci.Find(settings, "firecracker", installFirecracker)
	var install *installation
	if problem == "" {
		install, problem = findInstallation(program)
	}
	if err := unix.Access("/dev/kvm", unix.R_OK|unix.W_OK); problem == "" && err != nil {
		problem = fmt.Sprintf("/dev/kvm cannot be opened (%v); use a node with hardware or nested virtualisation", err)
	}
	if status.Problem = problem; problem == "" {
		status.Problem = verdictOn(ctx, install)
	}
	return program, status
}

// trialsDir has the result of each trial boot. An open /dev/kvm does not mean that a guest can run.
var trialsDir = filepath.Join(backends.RunDir, ".fc")

// failureLasts is how long a failed trial stands. A good one stands until the node restarts or a file changes.
const failureLasts = 10 * time.Minute

// Reprobe makes the next Probe boot a VM again.
func (*backend) Reprobe() {
	verdicts, _ := filepath.Glob(filepath.Join(trialsDir, "verdict-*"))
	for _, verdict := range verdicts {
		_ = os.Remove(verdict)
	}
}

// verdictOn says why a VM does not boot on this node, if that is so.
func verdictOn(ctx context.Context, install *installation) string {
	key := sha256.Sum256([]byte(install.fingerprint()))
	verdict := filepath.Join(trialsDir, fmt.Sprintf("verdict-%x", key[:8]))

	// Containers that arrive during a trial wait for it.
	lock, err := lockTrials()
	if err != nil {
		return fmt.Sprintf("a trial boot is not possible (%v); run as root", err)
	}
	defer lock.Close()
	if info, err := os.Stat(verdict); err == nil && (info.Size() == 0 || time.Since(info.ModTime()) < failureLasts) {
		if problem, err := os.ReadFile(verdict); err == nil {
			return string(problem)
		}
	}
	var problem string
	if err := trialBoot(ctx, install); err != nil {
		problem = fmt.Sprintf("a trial VM did not boot (%v); use a node whose KVM works, and run bulkhead doctor to try again", err)
	}
	if ctx.Err() == nil {
		_ = os.WriteFile(verdict, []byte(problem), 0o600)
	}
	return problem
}

func lockTrials() (*os.File, error) {
	if err := os.MkdirAll(trialsDir, 0o711); err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(filepath.Join(trialsDir, "lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

func trialBoot(ctx context.Context, install *installation) error {
	dir := filepath.Join(trialsDir, "trial")
	// A shim may have been killed during the last one.
	if err := removeMachine(dir); err != nil {
		return err
	}
	m, err := startMachine(install, plan{dir: dir, size: size{cpus: 1, memory: 256 << 20, disk: 16 << 20}})
	if err == nil {
		err = m.boot(ctx)
	}
	return errors.Join(err, removeMachine(dir))
}
