package policy

import (
	"cmp"
	"errors"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"
)

// maxStackDepth is above the kernel's limit on filesystems that stack on one another, which is 2.
const maxStackDepth = 4

// stack is the verdict on what lies beneath a source: the layers of the
// overlays that it is on or holds, and the layers of those layers.
type stack struct {
	// breach finishes a sentence about the source if a layer is protected, or cannot be identified.
	breach string
	// opaque is whether breach is of the second kind.
	opaque bool
	// unlisted finishes one if a layer is neither the client's own nor in mounts.allow.
	unlisted string
}

// stackWalk descends through the layers of one source.
type stackWalk struct {
	*admission
	stack
	// image is whether a runtime mounted the source, and so may have made it of an image's layers.
	image bool
	// own is the container's folder that the source lies in, if any.
	own *Location
}

// unstack judges all that b is made of.
func (a *admission) unstack(b bind) stack {
	w := &stackWalk{admission: a, own: b.own, image: b.ownRoot || a.PodID() != "" && b.inOwnFolder(b.Location)}
	if b.ownRoot {
		w.judgeInRoot(b.Location, b, ", a bind of "+b.Origin)
	}
	w.descend(b.Location, "", 0)
	for _, sub := range b.Submounts {
		holds := ", which holds the mount " + sub.Path
		if b.ownRoot {
			w.judgeInRoot(sub, b, holds)
		}
		w.descend(sub, holds, 0)
	}
	return w.stack
}

// judgeInRoot judges a mount in a runtime's own root by where it comes from. The root's place is
// the runtime's, but some snapshotters bind a directory there, and a client can name any.
func (w *stackWalk) judgeInRoot(l Location, root bind, how string) {
	madeThere := l.Origin == l.Path || within(l.Origin, w.host.Locate(path.Dir(root.Path)).Origin)
	if !madeThere || slices.Contains(kernelFilesystems, l.FSType) {
		l.Path = l.Origin
		w.judge(l, how)
	}
}

// descend judges the layers of the filesystem that l is on. how is the sentence so far.
func (w *stackWalk) descend(l Location, how string, depth int) {
	layers, err := w.host.Layers(l)
	if len(layers) == 0 && err == nil {
		return
	}
	if w.isHosts(l, depth) {
		return
	}
	if err != nil || depth == maxStackDepth {
		// A snapshotter may use a filesystem that does not tell its layers.
		if !w.image {
			w.cannotIdentify(how+", on a filesystem of type "+l.FSType, err)
		}
		return
	}
	// An entry of mounts.allow that is on the filesystem vouches for its layers.
	vouched := slices.ContainsFunc(w.profile.Mounts, func(dir string) bool { return l.in(w.host.Locate(dir)) })
	unlisted := w.unlisted
	for _, layer := range layers {
		w.visit(layer, how+", which has the layer "+layer.Path, depth)
	}
	if vouched {
		w.unlisted = unlisted
	}
	if w.breach == "" && !w.image {
		if err := w.host.VerifyLayers(l); err != nil {
			w.cannotIdentify(how+", an overlay", err)
		}
	}
}

// isHosts reports whether l is on a filesystem that the host keeps its own files or the client's state on.
// Such a one is judged by the protected paths on it. If the host is a container, its layers are not even visible.
func (w *stackWalk) isHosts(l Location, depth int) bool {
	if w.image && depth == 0 && l.Inner == "/" && l.Origin == l.Path {
		return false // the runtime has just mounted it, so there is no need to locate the protected paths
	}
	return w.own != nil && l.Device == w.own.Device || w.protectedPaths().liesOn(l)
}

func (w *stackWalk) visit(layer Layer, how string, depth int) {
	switch {
	case layer.Err == nil:
		w.judge(layer.Location, how)
		w.descend(layer.Location, how, depth+1)
	case w.image && errors.Is(layer.Err, fs.ErrNotExist):
		// containerd unmounts the ID-mapped copies of layers once the overlay has them.
		w.judge(w.host.Locate(layer.Path), how)
	case !w.image || !compactLayer.MatchString(layer.Path):
		w.cannotIdentify(how, layer.Err)
	}
}

func (w *stackWalk) cannotIdentify(how string, err error) {
	if w.breach == "" {
		w.breach, w.opaque = how+", whose files cannot be identified", true
		if err != nil {
			w.breach += " (" + err.Error() + ")"
		}
	}
	w.unlisted = cmp.Or(w.unlisted, how)
}

// judge holds a directory that the source shows to the rules for a source.
func (w *stackWalk) judge(l Location, how string) {
	if w.image && w.isImageLayer(l) {
		return
	}
	layer := bind{Source: Source{Location: l}}
	if w.client != nil {
		layer.own = w.verifiedFolder(l.Path)
	}
	if w.breach == "" {
		if breach := w.sourceBreach(layer); breach != "" {
			w.breach = how + breach
		}
	}
	if !w.clientOwns(layer) && !w.inAllowedDir(l) {
		w.unlisted = cmp.Or(w.unlisted, how)
	}
}

var (
	// compactLayer matches the relative names that containerd and Docker give the layers of
	// a large image, so that the mount's options fit in a page.
	compactLayer = regexp.MustCompile(`^([0-9]+/fs|l/[A-Z0-9]+|[0-9a-f]{64}/(diff|work))$`)
	// snapshotDir matches a directory of one snapshot, as containerd's snapshot storage names it.
	snapshotDir = regexp.MustCompile(`/snapshots/[0-9]+(/|$)`)
)

// isImageLayer reports whether l is where a snapshotter, or Docker's storage driver, keeps a layer.
func (a *admission) isImageLayer(l Location) bool {
	p := l.Path
	if a.inContainerd(l) && matchAny([]string{"*/io.containerd.snapshotter.*/*", "*/io.containerd.mount-manager.*/*", "*/tmpmounts/*"}, p) {
		return true
	}
	if root := a.dockerRoot(); root != "" && strings.HasPrefix(p, root+"/overlay2/") || snapshotDir.MatchString(p) {
		return a.clientStateBreach(l) == ""
	}
	return false
}
