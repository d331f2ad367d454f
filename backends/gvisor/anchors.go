package gvisor

import (
	"context"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/anchors"
	"github.com/bulkhead-runtime/bulkhead/internal/mountns"
	"github.com/bulkhead-runtime/bulkhead/internal/opentree"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

func anchorsPin(decision *policy.Decision) string {
	index := anchors.Index(decision)
	if index < 0 {
		return ""
	}
	return decision.Spec.Mounts[index].Source
}

// attachAnchors brings the container's anchors into the sentry's mount namespace. The spec brings them only into the
// gofer's, and with directfs it is the sentry that renames and removes the host's files.
func (c *container) attachAnchors(ctx context.Context) error {
	if c.anchors == "" {
		return nil
	}
	if err := c.sandbox.awaitOwnRoot(ctx); err != nil {
		return err
	}
	// The sentry's root is read-only, and this is its only directory besides /proc. It has only the time zone of its log.
	target, err := os.OpenFile(fmt.Sprintf("/proc/%d/root/etc", c.Pid()), unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer target.Close()

	tree, err := opentree.Clone(c.anchors, true)
	if err != nil {
		return err
	}
	defer tree.Close()
	ns, err := mountns.Of(c.Pid())
	if err != nil {
		return err
	}
	defer ns.Close()
	return ns.Do(func() error { return tree.AttachOn(target) })
}

// awaitOwnRoot waits for the sentry's pivot_root(2), which can come after runsc create has returned. A mount that is made
// before then is dropped with the old root.
func (s *sandbox) awaitOwnRoot(ctx context.Context) error {
	hostRoot, err := os.Stat("/")
	if err != nil {
		return err
	}
	for {
		root, err := os.Stat(fmt.Sprintf("/proc/%d/root", s.Pid()))
		if err != nil || !os.SameFile(root, hostRoot) {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(2 * time.Millisecond):
		}
	}
}
