package names

import (
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	dockerConfigFile = "config.v2.json"
	// maxDockerConfig allows for what the file shares with a spec, such as the environment, and as much again.
	maxDockerConfig = 2 * policy.MaxSpecSize
)

// DockerDir returns the directory in which Docker keeps the container's settings, or "".
func DockerDir(request *policy.Request) string {
	if !request.FromDocker() {
		return ""
	}
	// Every storage driver mounts the root three levels below Docker's data root, and Docker's users cannot change that.
	if root := request.Spec.Root; root != nil && filepath.IsAbs(root.Path) {
		return filepath.Join(root.Path, "..", "..", "..", "containers", request.ID)
	}
	// The hostname file is another container's if the two share a network.
	for _, m := range request.Spec.Mounts {
		containers := filepath.Dir(filepath.Dir(m.Source))
		if m.Destination == "/etc/hostname" && filepath.IsAbs(containers) && filepath.Base(containers) == "containers" {
			return filepath.Join(containers, request.ID)
		}
	}
	return ""
}

// FromDocker returns the names that a container has now. dir is from DockerDir.
func FromDocker(dir string) Names {
	settings := readDockerSettings(dir)
	return Names{ContainerName: strings.TrimPrefix(settings.Name, "/"), Image: settings.Config.Image}.shortened()
}

// DockerManifest returns the OCI descriptor of the manifest that a container was made from, as JSON. dir is from DockerDir.
// It returns nil unless Docker keeps its images in containerd.
func DockerManifest(dir string) json.RawMessage {
	if manifest := readDockerSettings(dir).ImageManifest; manifest != nil {
		return *manifest
	}
	return nil
}

type dockerSettings struct {
	Name          string
	Config        struct{ Image string }
	ImageManifest *json.RawMessage
}

// readDockerSettings returns the zero value if the settings cannot be read.
func readDockerSettings(dir string) dockerSettings {
	if dir == "" {
		return dockerSettings{}
	}
	// O_NONBLOCK keeps a FIFO from blocking, should another client of containerd have written the spec.
	file, err := os.OpenFile(filepath.Join(dir, dockerConfigFile), os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return dockerSettings{}
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return dockerSettings{}
	}

	var settings dockerSettings
	if err := json.NewDecoder(io.LimitReader(file, maxDockerConfig)).Decode(&settings); err != nil {
		return dockerSettings{}
	}
	return settings
}
