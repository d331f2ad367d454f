// Package wasmlayer gets the WebAssembly module or component that an image has as a layer of its own. containerd does not
// unpack such a layer, so it is only in the content store.
//
// This package is the shim's side. The content store is served only over gRPC, so a helper reads it: see package reader.
package wasmlayer

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/helper"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
)

const (
	// Subcommand makes the bulkhead command act as the helper.
	Subcommand = "wasm-layer"
	// OutputFD is the helper's descriptor of the file that it copies the layer to.
	OutputFD = 4

	timeout = time.Minute
)

// Protocol is how the shim talks to the helper, which sends one report.
var Protocol = ipc.Protocol[Container, Report]{Program: "bulkhead", Version: 1, Transport: ipc.Socket}

// Container says whose layer is wanted.
type Container struct {
	// Address is containerd's gRPC socket.
	Address       string
	Namespace, ID string
	// DockerManifest is the descriptor of the image's manifest, if the container is Docker's. Docker tells containerd at most
	// the image's name.
	DockerManifest json.RawMessage `json:",omitempty"`
}

// Report has at most one field set, and none if the image has no Wasm layer.
type Report struct {
	// Digest is that of the layer, which has been copied and verified.
	Digest string `json:",omitempty"`
	// Problem says why the image's Wasm layer cannot be used, and how to fix that.
	Problem string `json:",omitempty"`
}

// Copy writes a container's Wasm layer to a new file at path. The file remains only if the report has a digest.
// An error means that it is not known whether the image has such a layer.
func Copy(ctx context.Context, container *Container, path string) (Report, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return Report{}, err
	}
	defer file.Close()

	report, err := runHelper(ctx, container, file)
	if err != nil || report.Digest == "" {
		return report, errors.Join(err, os.Remove(path))
	}
	// The workload can be any user.
	return report, file.Chmod(0o444)
}

// runHelper does not record the helper, which exits by itself if the shim dies.
func runHelper(ctx context.Context, container *Container, output *os.File) (Report, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	process, err := helper.Start(Protocol, helper.Spec{Args: []string{Subcommand}, Files: []*os.File{output}})
	if err != nil {
		return Report{}, err
	}
	defer func() {
		process.Close()
		_ = process.Signal(context.WithoutCancel(ctx), syscall.SIGKILL)
		process.Wait()
	}()

	if err := process.Configure(ctx, container); err != nil {
		return Report{}, err
	}
	return process.Receive(ctx)
}
