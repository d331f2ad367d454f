package policy

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

const (
	criFolder  = "io.containerd.grpc.v1.cri"
	taskFolder = "io.containerd.runtime.v2.task"
)

// client is what a spec shows of the program that wrote it. Each client binds
// files from its own state, which is protected, and can keep that anywhere.
type client struct {
	// roots are the client's data roots, as far as they show.
	roots []string
	// layouts match the paths of this container's own files.
	layouts []layout
	// nerdctlStore is nerdctl's state for this containerd, if more than an annotation says so.
	nerdctlStore string
	// ordinary are directories in the roots whose contents are judged as any other path of the host is.
	ordinary []string
}

// A layout is one kind of file in a client's state: the root, then the folder
// that belongs to the container, then one of its entries.
type layout struct {
	// root is empty if the folder's name is proof enough, as when it holds the
	// container's ID. Otherwise it must be the client's.
	root string
	// folder has one element for each part of the path. An empty one matches any.
	folder  []string
	entries []string
}

// match returns the root and the container's folder in the clean path p.
func (l layout) match(p string) (root, folder string, ok bool) {
	if !strings.Contains(p, "/"+l.folder[0]+"/") {
		return "", "", false
	}
	parts := strings.Split(p, "/")
	for start := 1; start+len(l.folder) < len(parts); start++ {
		end := start + len(l.folder)
		matches := slices.EqualFunc(l.folder, parts[start:end], func(want, got string) bool { return want == "" || want == got })
		root = cmp.Or(strings.Join(parts[:start], "/"), "/")
		if matches && (l.entries == nil || slices.Contains(l.entries, parts[end])) && (l.root == "" || l.root == root) {
			return root, strings.Join(parts[:end], "/"), true
		}
	}
	return "", "", false
}

var networkFiles = []string{"hostname", "hosts", "resolv.conf"}

func (a *admission) identifyClient() *client {
	c := &client{}
	// add ignores a layout that an empty name would turn into a wildcard.
	add := func(name string, l layout) {
		if name != "" {
			c.layouts = append(c.layouts, l)
		}
	}
	switch {
	case a.PodID() != "":
		pod, uid := a.PodID(), a.cri(criPodUID)
		add(uid, layout{folder: []string{"pods", uid}, entries: []string{"etc-hosts", "containers", "volumes", "volume-subpaths"}})
		add(pod, layout{folder: []string{criFolder, "sandboxes", pod}, entries: append([]string{"shm"}, networkFiles...)})
		add(pod, layout{folder: []string{criFolder, "image-volumes", pod}})
		add(a.ID, layout{folder: []string{criFolder, "containers", a.ID}, entries: []string{"volumes"}})
	case a.FromDocker():
		add(a.ID, layout{folder: []string{"containers", a.ID}, entries: append([]string{"mounts"}, networkFiles...)})
		root := a.dockerRoot()
		add(root, layout{root: root, folder: []string{"volumes", ""}, entries: []string{"_data"}})
		for _, id := range a.neighbours() {
			add(root, layout{root: root, folder: []string{"containers", id}, entries: append([]string{"mounts"}, networkFiles...)})
		}
		c.roots = append(c.roots, root)
	default:
		root, ok := strings.CutSuffix(a.Spec.Annotations[nerdctlStateDir], "/containers/"+a.Namespace+"/"+a.ID)
		if !ok || !path.IsAbs(root) || a.ID == "" {
			break
		}
		root = a.host.Locate(root).Path
		c.roots = append(c.roots, root)
		if !a.isNerdctlStore(root) {
			// The annotation alone earns no exemption.
			for _, dir := range []string{"volumes", "containers", "etchosts"} {
				c.ordinary = append(c.ordinary, path.Join(root, dir, a.Namespace))
			}
			break
		}
		c.nerdctlStore = root
		add(root, layout{root: root, folder: []string{"volumes", a.Namespace, ""}, entries: []string{"_data"}})
		for _, id := range append(a.neighbours(), a.ID) {
			add(root, layout{root: root, folder: []string{"containers", a.Namespace, id}, entries: append([]string{"shm"}, networkFiles...)})
			add(root, layout{root: root, folder: []string{"etchosts", a.Namespace, id}, entries: networkFiles})
		}
	}
	return c
}

// neighbours returns the containers whose namespaces this one joins, and whose
// hosts and resolv.conf it therefore gets. Without a node to ask, that is any.
func (a *admission) neighbours() (ids []string) {
	for _, ns := range a.shared {
		if !ns.Host && (a.Host == nil || a.Host.Namespace == nil) {
			return []string{""}
		}
		for _, user := range ns.Users {
			ids = append(ids, user.ID)
		}
	}
	return ids
}

// dockerLayers are where Docker's storage drivers mount a container's root.
var dockerLayers = []string{
	"overlay2/*/merged", "fuse-overlayfs/*/merged", "rootfs/*/*", "vfs/dir/*", "btrfs/subvolumes/*", "zfs/graph/*",
}

// dockerRoot returns Docker's data root, going by root.path, which its users cannot choose.
func (a *admission) dockerRoot() string {
	if !a.FromDocker() || !path.IsAbs(a.Spec.Root.Path) {
		return ""
	}
	rootfs := a.host.Locate(a.Spec.Root.Path).Path
	root := path.Dir(path.Dir(path.Dir(rootfs)))
	for _, layer := range dockerLayers {
		if ok, _ := path.Match("/"+layer, strings.TrimPrefix(rootfs, root)); ok {
			return root
		}
	}
	return ""
}

// ownFolder returns the folder of this container's that p lies in, and notes its root.
func (c *client) ownFolder(p string) string {
	for _, l := range c.layouts {
		if root, folder, ok := l.match(p); ok {
			if !slices.Contains(c.roots, root) {
				c.roots = append(c.roots, root)
			}
			return folder
		}
	}
	return ""
}

// usualClientDirs are where clients keep their state unless they are told otherwise.
var usualClientDirs = []string{
	"/var/lib/kubelet", "/var/lib/docker", nerdctlDataRoot, "/var/lib/containerd", "/run/docker", "/run/containerd",
}

// clientStateBreach finishes a sentence about l if no client would keep its state there. A path's shape
// lifts the protection of runtimes' state, and of the system directories that runtimes are installed
// into. It lifts no other, so nothing under ~/.ssh or /etc passes for a client's.
func (a *admission) clientStateBreach(l Location) string {
	if withinAny(l.Path, usualClientDirs) || a.inContainerd(l) {
		return ""
	}
	return a.protectedPaths().without(func(g locatedGuard) bool {
		return g.what == runtimeState || g.path == "/var/snap" || g.path == "/run/user" ||
			g.path == "/usr" && within(l.Path, "/usr/local")
	}).breach(l, nil)
}

func (a *admission) inContainerd(l Location) bool { return a.inAny(l, a.host.ContainerdDirs) }

// verifiedFolder returns where the container's folder that p lies in is, if a client could have made it.
func (a *admission) verifiedFolder(p string) *Location {
	name := a.client.ownFolder(p)
	if name == "" {
		return nil
	}
	folder := a.host.Locate(name)
	if a.clientStateBreach(folder) != "" {
		return nil
	}
	return &folder
}
