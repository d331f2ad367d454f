package firecracker

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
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
	status := policy.BackendStatus{Egress: network.Modes(), Events: backends.AllEvents()}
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
