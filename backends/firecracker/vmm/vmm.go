// Package vmm is bulkhead-vmm, the helper that starts Firecracker through its jailer, and configures it through its API.
//
// It is a separate program because the Firecracker SDK is too large to link into every shim. No process of it remains
// while the guest runs.
package vmm

import (
	"context"
	"os"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
)

// Main runs the command jail, boot or snapshot, and returns its exit status.
func Main() int {
	ctx := context.Background()
	command := os.Args[len(os.Args)-1]
	switch command {
	case protocol.CommandJail:
		return run(protocol.VMMJail, execJailer)
	case protocol.CommandBoot:
		return run(protocol.VMMBoot, func(config *protocol.BootConfig) error { return boot(ctx, newClient(), config) })
	case protocol.CommandSnapshot:
		return run(protocol.VMMSnapshot, func(*protocol.Empty) error { return createSnapshot(ctx, newClient()) })
	}
	protocol.VMMJail.Connect().Fail(ipc.ErrNoConfig)
	return 1
}

// run waits for a command's config, runs the command, and returns the exit status.
func run[Config any](declared ipc.Protocol[Config, protocol.Empty], command func(*Config) error) int {
	conn := declared.Connect()
	config, err := conn.ReadConfig()
	if err == nil {
		err = command(config)
	}
	if err != nil {
		conn.Fail(err)
		return 1
	}
	return 0
}
