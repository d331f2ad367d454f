// Package names finds out what a container's client calls it, its image and its pod. containerd tells a shim none of
// that, so it comes from the spec's annotations and from Docker's own files.
//
// A workload's author chooses these names. They are for people to read and search by, and nothing is decided by them.
// DockerManifest is no such name: Docker resolves it.
package names

import (
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// MaxLength is the number of bytes of a name that are kept. Every audit record of a container repeats its names.
const MaxLength = 512

// Names says whose a container is. A field is empty if the client does not tell it.
type Names struct {
	ContainerName string `json:"container_name,omitempty"`
	Image         string `json:"image,omitempty"`
	PodName       string `json:"pod_name,omitempty"`
	PodNamespace  string `json:"pod_namespace,omitempty"`
}

// Of returns the names of the container that a request would create.
func Of(request *policy.Request) Names {
	annotations := request.Spec.Annotations
	switch {
	case request.FromDocker():
		return FromDocker(DockerDir(request))
	case request.PodID() != "":
		return fromCRI(annotations).shortened()
	}
	// nerdctl passes on the image's digest, but not its name. ctr passes on nothing.
	return Names{ContainerName: annotations["nerdctl/name"], Image: annotations["nerdctl/image-digest"]}.shortened()
}

// fromCRI reads only the annotations that CRI writes for this type of container. A pod's author can add the other type's.
func fromCRI(annotations map[string]string) Names {
	const prefix = "io.kubernetes.cri."
	n := Names{PodName: annotations[prefix+"sandbox-name"], PodNamespace: annotations[prefix+"sandbox-namespace"]}
	if annotations[prefix+"container-type"] == "container" {
		n.ContainerName = annotations[prefix+"container-name"]
		n.Image = annotations[prefix+"image-name"]
	}
	return n
}

func (n Names) shortened() Names {
	for _, name := range []*string{&n.ContainerName, &n.Image, &n.PodName, &n.PodNamespace} {
		if len(*name) > MaxLength {
			*name = strings.ToValidUTF8((*name)[:MaxLength], "") + "..."
		}
	}
	return n
}

// FullName returns the most specific name: NAMESPACE/POD/CONTAINER, NAMESPACE/POD, the container's name, or "".
func (n Names) FullName() string {
	if n.PodName == "" {
		return n.ContainerName
	}
	return strings.TrimSuffix(n.PodNamespace+"/"+n.PodName+"/"+n.ContainerName, "/")
}

// Is reports whether name is the container's: CONTAINER or NAMESPACE/POD/CONTAINER.
func (n Names) Is(name string) bool {
	return n.ContainerName != "" && (name == n.ContainerName || strings.Contains(name, "/") && name == n.FullName())
}

// IsInPod reports whether name is that of the container's pod: POD or NAMESPACE/POD.
func (n Names) IsInPod(name string) bool {
	namespace, pod, qualified := strings.Cut(name, "/")
	if !qualified {
		return name != "" && name == n.PodName
	}
	return pod != "" && pod == n.PodName && namespace == n.PodNamespace
}
