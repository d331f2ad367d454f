package sandbox

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/opencontainers/cgroups"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// Host performs the steps that change the host's mounts, cgroups and network. Unit tests replace it, and so need no
// root.
type Host interface {
	// MountRootfs mounts a container's root filesystem on dir, which it creates.
	MountRootfs(rootfs []*types.Mount, dir string) error
	// UnmountRootfs unmounts whatever is mounted on dir.
	UnmountRootfs(dir string) error
	// ReleasePins removes the pins that a container no longer needs once it has started. root is its root path.
	ReleasePins(containerDir, root string) error
	// Unpin removes all of a container's pins.
	Unpin(containerDir string) error
	// JoinCgroup moves the shim into an existing cgroup.
	JoinCgroup(path string) error
	// StartGateway puts a gateway between the network namespace of pid and the network.
	StartGateway(ctx context.Context, config *network.Config, pid int, callbacks GatewayCallbacks) (Gateway, error)
	// StopGateway stops a gateway, which another shim may have started.
	StopGateway(gateway proc.Identity)
	// ForwardLocalhost relays connections to localhost in a network namespace into a sandbox's own network stack.
	ForwardLocalhost(namespacePath string, sandbox backends.Dialer) (io.Closer, error)
}

// GatewayCallbacks receive what a gateway has to tell.
type GatewayCallbacks struct {
	// Started is called before the gateway changes anything. If it fails, the gateway exits.
	Started func(gateway proc.Identity) error
	// Attempt is called for each connection or DNS query that belongs in the audit log.
	Attempt func(network.Attempt)
	// Blocked is called with the number of attempts that were blocked since its last call.
	Blocked func(count int)
}

// Gateway is a running gateway.
type Gateway interface {
	// Wait returns once the gateway has exited and its callbacks have returned.
	Wait()
	// Close restores the client's interfaces after the gateway has been stopped.
	Close(ctx context.Context) error
}

// LinuxHost is the real Host.
type LinuxHost struct{}

// MountRootfs implements Host.
func (LinuxHost) MountRootfs(rootfs []*types.Mount, dir string) error {
	if err := os.MkdirAll(dir, 0o711); err != nil {
		return err
	}
	return mount.All(mount.FromProto(rootfs), dir)
}

// UnmountRootfs implements Host.
func (LinuxHost) UnmountRootfs(dir string) error {
	return mounts.Detach(dir)
}

// ReleasePins implements Host.
func (LinuxHost) ReleasePins(containerDir, root string) error {
	return mounts.Release(containerDir, root)
}

// Unpin implements Host.
func (LinuxHost) Unpin(containerDir string) error {
	return mounts.Unpin(containerDir)
}

// JoinCgroup implements Host.
func (LinuxHost) JoinCgroup(path string) error {
	path = filepath.Clean("/" + path)
	dirs := []string{"/sys/fs/cgroup" + path}
	if !cgroups.IsCgroup2UnifiedMode() {
		dirs, _ = filepath.Glob("/sys/fs/cgroup/*" + path)
	}
	if len(dirs) == 0 {
		return fmt.Errorf("the ShimCgroup %s does not exist", path)
	}
	for _, dir := range dirs {
		if err := cgroups.WriteCgroupProc(dir, os.Getpid()); err != nil {
			return fmt.Errorf("join the ShimCgroup %s: %w", path, err)
		}
	}
	return nil
}

// StartGateway implements Host.
func (LinuxHost) StartGateway(ctx context.Context, config *network.Config, pid int, on GatewayCallbacks) (Gateway, error) {
	gateway, err := network.Start(ctx, config, pid, network.Callbacks{Started: on.Started, Attempt: on.Attempt, Blocked: on.Blocked})
	if err != nil {
		return nil, err
	}
	return gateway, nil
}

// StopGateway implements Host.
func (LinuxHost) StopGateway(gateway proc.Identity) {
	network.Stop(gateway)
}

// ForwardLocalhost implements Host.
func (LinuxHost) ForwardLocalhost(namespacePath string, sandbox backends.Dialer) (io.Closer, error) {
	return network.ForwardLocalhost(namespacePath, sandbox)
}
