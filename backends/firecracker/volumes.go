package firecracker

import (
	"context"
	"fmt"
	"sync"

	"github.com/containerd/log"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/sandboxes"
	"github.com/bulkhead-runtime/bulkhead/internal/anchors"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// volume is a directory of the host that the guest mounts once, and binds into each container of the pod that uses it.
// Sockets, FIFOs, locks, inotify and the page cache belong to the guest's inodes, so they do not span two FUSE mounts.
//
// It is either a FUSE mount with its own file server, or a tmpfs in the guest that stands in for an empty one on the host.
type volume struct {
	key protocol.Key
	dir dirID
	// files is nil for a tmpfs.
	files *fileServer
	// users counts the containers' mounts of the volume.
	users int
}

// volumeTable holds a machine's volumes.
type volumeTable struct {
	// mu is held while a volume is being mounted, so that two containers that start together get the same one.
	mu    sync.Mutex
	byDir map[dirID]*volume
}

// acquireVolumes puts those of c's bind mounts that the pod's containers can share into request.Volumes.
func (c *container) acquireVolumes(ctx context.Context, request *protocol.RunRequest) error {
	decision := c.req.Decision
	if !sandboxes.InPod(decision.Spec) {
		return nil
	}
	if !c.machine.features.Volumes {
		log.G(ctx).Warn("the guest is of an earlier release, so sockets and locks will not work across the pod's " +
			"containers; rebuild it with make guest install")
		return nil
	}

	request.Volumes = map[int]protocol.VolumeMount{}
	for i, mount := range decision.Spec.Mounts {
		// The read-only paths in a protected mount are kept up for one container, and only while it runs.
		if !policy.IsBind(mount) || decision.Protects(i) || i == anchors.Index(decision) {
			continue
		}
		if err := c.acquireVolume(ctx, i, request); err != nil {
			return fmt.Errorf("share the volume at %s: %w", mount.Destination, err)
		}
	}
	return nil
}

// acquireVolume adds the mount with the given index to request.Volumes, unless it is to have a share of its own.
func (c *container) acquireVolume(ctx context.Context, mount int, request *protocol.RunRequest) error {
	source, shareable, err := findVolumeSource(c.req.Decision, mount)
	if err != nil || !shareable {
		return err
	}

	table := &c.machine.volumes
	table.mu.Lock()
	defer table.mu.Unlock()
	v := table.byDir[source.dir]
	if v == nil {
		if source.joinOnly {
			return nil
		}
		v, err = c.machine.mountVolume(ctx, source)
		if err != nil {
			return err
		}
		if table.byDir == nil {
			table.byDir = map[dirID]*volume{}
		}
		table.byDir[v.dir] = v
	}

	v.users++
	c.volumes = append(c.volumes, v)
	request.Volumes[mount] = protocol.VolumeMount{Volume: v.key, SubPath: source.subPath}
	return nil
}

func (m *machine) mountVolume(ctx context.Context, source volumeSource) (*volume, error) {
	// A volume that the guest mounted after the call was abandoned would never be unmounted.
	ctx = context.WithoutCancel(ctx)
	v := &volume{key: m.newKey(), dir: source.dir}

	if tmpfs := source.asTmpfs(); tmpfs != nil {
		_, err := call(ctx, m, protocol.MountVolume, protocol.VolumeRequest{Key: v.key, Tmpfs: tmpfs})
		return v, err
	}

	var exported shares
	defer exported.close()
	if _, err := exported.add(source.path, false); err != nil {
		return nil, err
	}
	v.files = &fileServer{}
	streams, err := v.files.start(ctx, m, protocol.FileServerConfig{Volume: true}, &exported)
	if err == nil {
		_, err = call(ctx, m, protocol.MountVolume, protocol.VolumeRequest{Key: v.key, Files: streams})
	}
	if err != nil {
		v.files.stop()
		return nil, err
	}
	return v, nil
}

// releaseVolumes ends the guest's access to each of c's volumes that no other container uses. It is idempotent.
func (c *container) releaseVolumes(ctx context.Context) {
	c.releaseVolumesOnce.Do(func() {
		unused := c.machine.volumes.release(c.volumes)
		// The servers are stopped first, so that a guest gains nothing by delaying a call.
		for _, v := range unused {
			v.files.stop()
		}
		for _, v := range unused {
			v.files.awaitExit(c.machine)
			_, err := call(context.WithoutCancel(ctx), c.machine, protocol.UnmountVolume, v.key)
			if err != nil && !c.machine.Ended() {
				log.G(ctx).WithError(err).Warn("could not unmount a volume of container " + c.req.ID)
			}
		}
	})
}

// release counts one user less of each volume, and removes and returns those that are now unused. A tmpfs is kept for as
// long as the VM runs, because it holds the only copy of its files.
func (t *volumeTable) release(volumes []*volume) (unused []*volume) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, v := range volumes {
		v.users--
		if v.users == 0 && v.files != nil {
			delete(t.byDir, v.dir)
			unused = append(unused, v)
		}
	}
	return unused
}
