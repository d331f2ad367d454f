// Package sandboxes tells a backend which sandbox a container belongs to.
//
// A sandbox is a pod, or a container that is not in one. Its owner is the container that it is created for and ends
// with: the pod's pause container, or the lone container itself. The pod's other containers join it.
package sandboxes

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// IsOwner reports whether a container owns its sandbox.
func IsOwner(inst *backends.Instance) bool { return inst.ID == inst.SandboxID }

// InPod reports whether a container is part of a pod. It is true of the pause container too.
func InPod(spec *specs.Spec) bool { return spec.Annotations["io.kubernetes.cri.sandbox-id"] != "" }

// DirName returns a name of the given even length, up to 64, for the directory of a container's sandbox. It is a hash,
// because the path of a Unix socket has no room for a namespace and an ID.
//
// The names must not change, since a later release finds a running sandbox by them.
func DirName(inst *backends.Instance, length int) string {
	sum := sha256.Sum256([]byte(key(inst)))
	return hex.EncodeToString(sum[:length/2])
}

// NotRunning returns the error for a container whose sandbox does not exist, or has not started.
func NotRunning(inst *backends.Instance) error {
	return fmt.Errorf("sandbox %s is not running", inst.SandboxID)
}

// key is the same for all the containers of a sandbox, and unique on the host.
func key(inst *backends.Instance) string { return inst.Namespace + "/" + inst.SandboxID }
