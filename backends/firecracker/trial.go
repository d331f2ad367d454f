package firecracker

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// trialsDir has the result of each trial boot. An open /dev/kvm does not mean that a guest can run.
var trialsDir = filepath.Join(backends.RunDir, ".fc")

const (
	// failureLasts is how long a failed trial stands. A good one stands until the host restarts or a file changes.
	failureLasts = 10 * time.Minute

	// A trial needs room for the jailer's copy of Firecracker, a small disk, and a few directories and devices.
	trialBytes  = 32 << 20
	trialInodes = 64
)

// trialResult is the stored result of a trial boot. A file that is empty or cut short is not a result.
type trialResult struct {
	Booted  bool   `json:"booted"`
	Problem string `json:"problem,omitempty"`
}

// Reprobe makes the next Probe boot a VM again.
func (*backend) Reprobe() {
	// Shims of the first release, which may still be running, keep their results in verdict-*.
	for _, pattern := range []string{"result-*", "verdict-*"} {
		results, _ := filepath.Glob(filepath.Join(trialsDir, pattern))
		for _, result := range results {
			_ = os.Remove(result)
		}
	}
}

// verdictOn says why a VM does not boot on this host, if that is so.
func verdictOn(ctx context.Context, install *installation) string {
	return cachedTrial(ctx, trialsDir, install.fingerprint(), func() error { return trialBoot(ctx, install) })
}

// cachedTrial returns the problem that boot has, if any. It calls boot only if dir has no result that still stands.
func cachedTrial(ctx context.Context, dir, fingerprint string, boot func() error) string {
	key := sha256.Sum256([]byte(fingerprint))
	path := filepath.Join(dir, fmt.Sprintf("result-%x", key[:8]))
	if result, stands := loadTrialResult(path); stands {
		return result.Problem
	}

	// Containers that arrive during a trial wait for it.
	lock, err := lockTrials(ctx, dir)
	if errors.Is(err, os.ErrPermission) {
		return fmt.Sprintf("a trial boot is not possible (%v); run as root", err)
	}
	if err != nil {
		return fmt.Sprintf("a trial boot is not possible (%v); check %s, and try again", err, dir)
	}
	defer lock.Close()
	if result, stands := loadTrialResult(path); stands {
		return result.Problem
	}

	// The jailer and mkfs report a full filesystem only as text, so it is measured, before and after.
	wasFull := lacksRoomForTrial(dir)
	result := trialResult{Booted: true}
	if err := boot(); err != nil {
		if wasFull || lacksRoomForTrial(dir) || errors.Is(err, unix.ENOSPC) {
			// This says nothing about KVM, so it is not stored.
			return fmt.Sprintf("a trial VM did not boot (%v); free %d MiB for %s, and try again", err, trialBytes>>20, dir)
		}
		result = trialResult{Problem: fmt.Sprintf(
			"a trial VM did not boot (%v); use a node whose KVM works, and run bulkhead doctor to try again", err)}
	}
	if data, err := json.Marshal(result); err == nil && ctx.Err() == nil {
		_ = os.WriteFile(path, data, 0o600) // If this fails, the next container has a trial of its own.
	}
	return result.Problem
}

// loadTrialResult returns the result that is stored at path, and whether it still stands.
func loadTrialResult(path string) (result trialResult, stands bool) {
	data, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(data, &result) != nil {
		return trialResult{}, false
	}
	if result.Booted {
		return result, true
	}
	info, err := os.Stat(path)
	if err != nil {
		return trialResult{}, false
	}
	// The age is negative if the clock has been set back.
	age := time.Since(info.ModTime())
	return result, result.Problem != "" && age >= 0 && age < failureLasts
}

func lacksRoomForTrial(dir string) bool {
	var fs unix.Statfs_t
	if unix.Statfs(dir, &fs) != nil {
		return false
	}
	// A filesystem with no limit reports a total of zero.
	lacksBytes := fs.Blocks > 0 && fs.Bfree < trialBytes/uint64(fs.Bsize) //nolint:gosec // A block's size is positive.
	lacksInodes := fs.Files > 0 && fs.Ffree < trialInodes
	return lacksBytes || lacksInodes
}

// lockTrials waits for the lock on dir for as long as ctx lasts.
func lockTrials(ctx context.Context, dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o711); err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(filepath.Join(dir, "lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	err = poll(ctx, func() error { return unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) })
	if err != nil {
		return nil, errors.Join(fmt.Errorf("wait for another trial: %w", err), lock.Close())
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
