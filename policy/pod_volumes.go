package policy

import (
	"path"
	"strings"
)

// PodShm is the [PodVolume.Name] of a pod's /dev/shm. No Kubernetes volume can have that name.
const PodShm = "/dev/shm"

// emptyDirs is where the kubelet keeps a pod's emptyDir volumes, below the pod's directory.
const emptyDirs = "volumes/kubernetes.io~empty-dir"

// PodVolume is a bind mount of one of a pod's emptyDir volumes, or of its /dev/shm. Sockets, FIFOs, locks and inotify
// must work there between the pod's containers, so a backend with a kernel of its own has to mount it only once.
type PodVolume struct {
	// Mount is the index of the mount in the spec.
	Mount int `json:"mount"`
	// Name is the volume's name in the pod, or [PodShm].
	Name string `json:"name"`
	// SubPath is the path within the volume that is mounted. It is empty for the whole volume.
	SubPath string `json:"sub_path,omitempty"`
	// Dir is the whole volume's directory on the host. It is set only with SubPath, and is not pinned.
	Dir string `json:"dir,omitempty"`
}

// podVolumes finds the pod's volumes among the container's bind mounts.
func (a *admission) podVolumes() []PodVolume {
	if a.PodID() == "" {
		return nil
	}
	var volumes []PodVolume
	for _, b := range a.binds {
		if !a.clientOwns(b) {
			continue
		}
		name, subPath := b.podVolume()
		if name == "" {
			continue
		}
		volume := PodVolume{Mount: b.index, Name: name, SubPath: subPath}
		if subPath != "" {
			volume.Dir = path.Join(b.own.Path, emptyDirs, name)
		}
		volumes = append(volumes, volume)
	}
	return volumes
}

// podVolume returns the name of the volume that b shows and the path within it, or "" if b is some other file of the pod.
func (b bind) podVolume() (name, subPath string) {
	if b.Path == path.Join(b.own.Path, "shm") {
		return PodShm, ""
	}
	// For a subPath, the kubelet hands over a bind mount of its own, whose origin is in the volume.
	for _, p := range []string{b.Path, b.Origin} {
		if rest, found := strings.CutPrefix(p, path.Join(b.own.Path, emptyDirs)+"/"); found {
			name, subPath, _ = strings.Cut(rest, "/")
			return name, subPath
		}
	}
	return "", ""
}
