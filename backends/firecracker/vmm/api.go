package vmm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/sirupsen/logrus"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// newClient returns a client of Firecracker's API socket, of which descriptor 3 is an O_PATH descriptor.
func newClient() *sdk.Client {
	// The shim enforces its own deadline. The SDK's default is 500 ms, and loading a kernel can take longer.
	_ = os.Setenv("FIRECRACKER_GO_SDK_REQUEST_TIMEOUT_MILLISECONDS", "300000")
	return sdk.NewClient("/proc/self/fd/3", logrus.NewEntry(logrus.StandardLogger()), false)
}

// boot configures and starts the VM, or restores it if config names a snapshot.
func boot(ctx context.Context, api *sdk.Client, config *protocol.BootConfig) error {
	if config.Snapshot != "" {
		return loadSnapshot(ctx, api, config.Snapshot)
	}

	size := &models.MachineConfiguration{
		VcpuCount:       &config.CPUs,
		MemSizeMib:      &config.MemoryMiB,
		TrackDirtyPages: config.TrackDirtyPages,
	}
	if _, err := api.PutMachineConfiguration(ctx, size); err != nil {
		return fmt.Errorf("size the machine: %w", err)
	}

	kernel := &models.BootSource{
		KernelImagePath: new(protocol.KernelFile),
		InitrdPath:      protocol.InitrdFile,
		BootArgs:        config.KernelArgs,
	}
	if _, err := api.PutGuestBootSource(ctx, kernel); err != nil {
		return fmt.Errorf("set the kernel: %w", err)
	}

	if err := addDevices(ctx, api, config.Taps); err != nil {
		return err
	}

	start := &models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)}
	if _, err := api.CreateSyncAction(ctx, start); err != nil {
		return fmt.Errorf("start the machine: %w", err)
	}
	return nil
}

func addDevices(ctx context.Context, api *sdk.Client, taps []string) error {
	const driveID = "disk"
	drive := &models.Drive{
		DriveID:      new(driveID),
		PathOnHost:   new(protocol.DiskFile),
		IsRootDevice: new(false),
		IsReadOnly:   new(false),
	}
	if _, err := api.PutGuestDriveByID(ctx, driveID, drive); err != nil {
		return fmt.Errorf("add the disk: %w", err)
	}

	const guestCID int64 = 3
	vsock := &models.Vsock{GuestCid: new(guestCID), UdsPath: new(protocol.VsockSocket)}
	if _, err := api.PutGuestVsock(ctx, vsock); err != nil {
		return fmt.Errorf("add vsock: %w", err)
	}

	for _, tap := range taps {
		device := &models.NetworkInterface{IfaceID: &tap, HostDevName: &tap}
		if _, err := api.PutGuestNetworkInterfaceByID(ctx, tap, device); err != nil {
			return fmt.Errorf("add %s: %w", tap, err)
		}
	}
	return nil
}

// loadSnapshot restores the VM and resumes it. The devices need no configuration, because the disk, the TAP devices and
// the vsock socket have the same names in every jail.
func loadSnapshot(ctx context.Context, api *sdk.Client, dir string) error {
	_, err := api.LoadSnapshot(ctx, &models.SnapshotLoadParams{
		SnapshotPath: new(filepath.Join(dir, protocol.StateFile)),
		MemFilePath:  new(filepath.Join(dir, protocol.MemoryFile)),
		ResumeVM:     true,
	})
	return err
}

// createSnapshot pauses the VM, writes a snapshot of it to the chroot, and resumes it even if that failed.
func createSnapshot(ctx context.Context, api *sdk.Client) error {
	if _, err := api.PatchVM(ctx, &models.VM{State: new(models.VMStatePaused)}); err != nil {
		return fmt.Errorf("pause the machine: %w", err)
	}
	// A diff snapshot holds only the dirty pages. A VM's first one is relative to zeroed memory, so it is complete.
	_, snapshotErr := api.CreateSnapshot(ctx, &models.SnapshotCreateParams{
		SnapshotType: models.SnapshotCreateParamsSnapshotTypeDiff,
		SnapshotPath: new(protocol.StateFile),
		MemFilePath:  new(protocol.MemoryFile),
	})
	_, resumeErr := api.PatchVM(ctx, &models.VM{State: new(models.VMStateResumed)})
	return errors.Join(snapshotErr, resumeErr)
}
