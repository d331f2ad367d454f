// Package vmm is the program that starts Firecracker through its jailer, and
// boots it. It links the Firecracker SDK, which is too large for every shim to
// carry, and it is gone by the time the guest runs.
package vmm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// Main runs the command jail, boot or snapshot, and returns its exit status.
func Main() int {
	err := errors.New("the shim runs this program")
	switch input := json.NewDecoder(os.Stdin); os.Args[len(os.Args)-1] {
	case "jail":
		var j wire.Jail
		if err = input.Decode(&j); err == nil {
			err = jail(j)
		}
	case "boot":
		var b wire.Boot
		if err = input.Decode(&b); err == nil {
			err = boot(context.Background(), connect(), b)
		}
	case "snapshot":
		err = snapshot(context.Background(), connect())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-vmm:", err)
		return 1
	}
	return 0
}

// jail becomes the jailer, which becomes Firecracker. It runs in namespaces of
// its own, so its mounts are never where containerd removes files.
func jail(j wire.Jail) error {
	if os.Getpid() != 1 {
		return errors.New("jail needs namespaces of its own")
	}
	if err := unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, ""); err != nil {
		return err
	}
	// The jailer puts devices and a program in the chroot, whatever options its filesystem has.
	if err := errors.Join(unix.Mount(j.Root, j.Root, "", unix.MS_BIND, ""), unix.Mount("", j.Root, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_NOSUID, "")); err != nil {
		return fmt.Errorf("mount the jail: %w", err)
	}
	for name, source := range j.Files {
		target := filepath.Join(j.Root, name)
		info, err := os.Stat(source)
		if err == nil && info.IsDir() {
			err = os.Mkdir(target, 0o500)
		} else if err == nil {
			err = os.WriteFile(target, nil, 0o400)
		}
		if err := errors.Join(err, unix.Mount(source, target, "", unix.MS_BIND, ""),
			unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, "")); err != nil {
			return fmt.Errorf("put %s in the jail: %w", source, err)
		}
	}
	// With no NUMA node the jailer makes no cgroup, and the process stays in the sandbox's.
	// With no seccomp argument Firecracker uses its own filter.
	args := sdk.NewJailerCommandBuilder().WithID(wire.JailID).WithUID(j.UID).WithGID(j.UID).WithNumaNode(-1).
		WithExecFile(j.Firecracker).WithChrootBaseDir(j.Base).WithFirecrackerArgs("--api-sock", "/"+wire.APISocket, "--level", "Error").Args()
	// Firecracker passes its stdin to the guest's console.
	null, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err := errors.Join(err, unix.Dup3(null, unix.Stdin, 0), syscall.Setgroups(nil)); err != nil {
		return err
	}
	return unix.Exec(j.Jailer, append([]string{j.Jailer}, args...), nil)
}

// connect returns the machine whose API socket is descriptor 3.
func connect() *sdk.Client {
	// The shim has its own deadline. The SDK's is 500 ms, which loading a kernel can exceed.
	_ = os.Setenv("FIRECRACKER_GO_SDK_REQUEST_TIMEOUT_MILLISECONDS", "300000")
	return sdk.NewClient("/proc/self/fd/3", logrus.NewEntry(logrus.StandardLogger()), false)
}

// snapshot writes the machine to its chroot, and lets it go on.
func snapshot(ctx context.Context, api *sdk.Client) error {
	if _, err := api.PatchVM(ctx, &models.VM{State: new(models.VMStatePaused)}); err != nil {
		return fmt.Errorf("pause the machine: %w", err)
	}
	// A machine's first difference is from empty memory, and so is complete.
	_, err := api.CreateSnapshot(ctx, &models.SnapshotCreateParams{
		SnapshotType: models.SnapshotCreateParamsSnapshotTypeDiff, SnapshotPath: new(wire.StateFile), MemFilePath: new(wire.MemoryFile),
	})
	_, resumeErr := api.PatchVM(ctx, &models.VM{State: new(models.VMStateResumed)})
	return errors.Join(err, resumeErr)
}

// boot configures and starts the machine.
func boot(ctx context.Context, api *sdk.Client, b wire.Boot) error {
	if b.Snapshot != "" {
		// The disk, the taps and the vsock have the same names in every jail.
		_, err := api.LoadSnapshot(ctx, &models.SnapshotLoadParams{
			SnapshotPath: new(filepath.Join(b.Snapshot, wire.StateFile)), MemFilePath: new(filepath.Join(b.Snapshot, wire.MemoryFile)), ResumeVM: true,
		})
		return err
	}
	if _, err := api.PutMachineConfiguration(ctx, &models.MachineConfiguration{VcpuCount: &b.CPUs, MemSizeMib: &b.MemoryMiB, TrackDirtyPages: b.TrackPages}); err != nil {
		return fmt.Errorf("size the machine: %w", err)
	}
	if _, err := api.PutGuestBootSource(ctx, &models.BootSource{KernelImagePath: new(wire.KernelFile), InitrdPath: wire.InitrdFile, BootArgs: b.Arguments}); err != nil {
		return fmt.Errorf("set the kernel: %w", err)
	}
	if _, err := api.PutGuestDriveByID(ctx, "disk", &models.Drive{DriveID: new("disk"), PathOnHost: new(wire.DiskFile), IsRootDevice: new(false), IsReadOnly: new(false)}); err != nil {
		return fmt.Errorf("add the disk: %w", err)
	}
	const guestCID = 3
	if _, err := api.PutGuestVsock(ctx, &models.Vsock{GuestCid: new(int64(guestCID)), UdsPath: new(wire.VsockSocket)}); err != nil {
		return fmt.Errorf("add vsock: %w", err)
	}
	for _, tap := range b.Taps {
		if _, err := api.PutGuestNetworkInterfaceByID(ctx, tap, &models.NetworkInterface{IfaceID: &tap, HostDevName: &tap}); err != nil {
			return fmt.Errorf("add %s: %w", tap, err)
		}
	}
	if _, err := api.CreateSyncAction(ctx, &models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)}); err != nil {
		return fmt.Errorf("start the machine: %w", err)
	}
	return nil
}
