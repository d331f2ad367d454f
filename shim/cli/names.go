package cli

import (
	"cmp"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// defaultDockerContainers is for a record that does not say where Docker keeps its container.
const defaultDockerContainers = "/var/lib/docker/containers"

// containerNames returns the names that a container's client knows it by, the most specific one first. They are read from
// the client's files each time, so that `docker rename` counts.
func containerNames(r *state.Record) []string {
	if request := (policy.Request{Namespace: r.Namespace}); request.FromDocker() {
		dir := cmp.Or(r.DockerDir, filepath.Join(defaultDockerContainers, r.ID))
		config := readJSON[struct{ Name string }](filepath.Join(dir, "config.v2.json"))
		return nonEmpty(strings.TrimPrefix(config.Name, "/"))
	}

	annotations := readJSON[specs.Spec](filepath.Join(r.Bundle, "config.json")).Annotations
	if r.Pod == "" {
		return nonEmpty(annotations["nerdctl/name"])
	}
	const cri = "io.kubernetes.cri."
	pod := annotations[cri+"sandbox-name"]
	names := nonEmpty(pod, annotations[cri+"container-name"])
	if podNamespace := annotations[cri+"sandbox-namespace"]; pod != "" && podNamespace != "" {
		names = slices.Insert(names, 0, podNamespace+"/"+pod)
	}
	return names
}

func nonEmpty(names ...string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return name == "" })
}

// readJSON returns the zero value if path is not a regular file of JSON. A spec can choose the path, so it may be a FIFO.
func readJSON[T any](path string) (value T) {
	const maxSize = 64 << 20
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return value
	}
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return value
	}
	defer file.Close()

	_ = json.NewDecoder(io.LimitReader(file, maxSize)).Decode(&value)
	return value
}
