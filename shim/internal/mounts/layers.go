package mounts

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// layerList is what one filesystem is made of.
type layerList struct {
	layers []policy.Layer
	err    error
	// verified is whether VerifyLayers has passed it.
	verified bool
}

var (
	// opaqueFilesystems are stacked, and do not say on what.
	opaqueFilesystems = []string{"aufs", "fuse.fuse-overlayfs", "fuse.unionfs", "fuse.unionfs-fuse"}
	// stackedOnSource show the directory that is their mount's source.
	stackedOnSource = []string{"ecryptfs", "shiftfs"}
)

// Layers returns the directories that the filesystem of l is made of, if it is a stacked one.
func (n *Resolver) Layers(l policy.Location) ([]policy.Layer, error) {
	if _, known := n.layers[l.Device]; !known {
		m := n.mountOn(l.Device)
		if m == nil {
			return nil, nil
		}
		names, err := layerNames(m)
		n.setLayers(l, names, err)
	}
	list := n.layers[l.Device]
	return list.layers, errors.Join(list.err, n.charge(0, len(list.layers)))
}

// NameLayers takes the layers of the overlay at l from the options that it was mounted with, if there are
// any. The mount table can have less: containerd shortens long names, and mounts copies for ID mapping.
func (n *Resolver) NameLayers(l policy.Location, options []string) {
	if len(options) == 0 || l.FSType != "overlay" {
		return
	}
	var names []string
	for _, option := range options {
		names = append(names, overlayLayers(splitEscaped(option, ','))...)
		if strings.HasSuffix(option, `\`) {
			// It runs on into whichever option reaches the kernel next, so it stands for a layer that cannot be opened.
			names = append(names, "./"+option)
		}
	}
	n.setLayers(l, names, nil)
}

func (n *Resolver) setLayers(l policy.Location, names []string, err error) {
	list := layerList{err: err}
	for _, name := range names {
		layer := n.openLayer(name)
		// The name may have been a symlink to anywhere, which the filesystem now hides.
		if layer.Device == l.Device {
			layer = policy.Layer{Location: policy.Location{Path: name}, Err: errors.New("the filesystem is mounted over that layer")}
		}
		list.layers = append(list.layers, layer)
	}
	if n.layers == nil {
		n.layers = map[string]layerList{}
	}
	n.layers[l.Device] = list
}

// mountOn returns the widest mount of a filesystem.
func (n *Resolver) mountOn(device string) *mountinfo.Info {
	var number [2]int
	if _, err := fmt.Sscanf(device, "%d:%d", &number[0], &number[1]); err != nil || n.table == nil {
		return nil
	}
	all := n.table.byDevice[number]
	if len(all) == 0 {
		return nil
	}
	return slices.MinFunc(all, func(a, b *mountinfo.Info) int { return len(a.Root) - len(b.Root) })
}

func (n *Resolver) openLayer(name string) policy.Layer {
	failed := policy.Layer{Location: policy.Location{Path: name}}
	if !path.IsAbs(name) {
		failed.Err = errors.New("the name is relative to a directory that the kernel does not record")
		return failed
	}
	source, err := Open(name, false)
	if err != nil {
		failed.Err = err
		return failed
	}
	defer source.Close()
	described, err := n.Describe(source)
	if err != nil {
		failed.Err = err
		return failed
	}
	return policy.Layer{Location: described.Location}
}

func layerNames(m *mountinfo.Info) ([]string, error) {
	switch kind, _, _ := strings.Cut(m.FSType, "."); {
	case m.FSType == "overlay":
		options := strings.Split(m.VFSOptions, ",")
		for i := range options {
			options[i] = unescapeOctal(options[i])
		}
		if names := overlayLayers(options); len(names) > 0 {
			return names, nil
		}
		return nil, errors.New("the mount table names no layer")
	case slices.Contains(opaqueFilesystems, m.FSType):
		return nil, errors.New("the mount table does not name its layers")
	case slices.Contains(stackedOnSource, m.FSType):
		return []string{m.Source}, nil
	case (kind == "fuse" || kind == "erofs") && path.IsAbs(m.Source) && !strings.HasPrefix(m.Source, "/dev/"):
		// bindfs, mergerfs and gocryptfs name their directories there, and EROFS its image.
		// Other FUSE servers may put anything there, so a name that leads nowhere is no layer.
		missing := func(name string) bool { return unix.Access(name, unix.F_OK) != nil }
		return slices.DeleteFunc(strings.Split(m.Source, ":"), missing), nil
	}
	return nil, nil
}

// overlayLayers returns the directories in an overlay's options, by the rules of fs/overlayfs/params.c.
func overlayLayers(options []string) (names []string) {
	for _, option := range options {
		switch key, value, _ := strings.Cut(option, "="); key {
		case "lowerdir":
			// Two colons come before a layer that has only data.
			for _, name := range splitEscaped(value, ':') {
				if name != "" {
					names = append(names, unescapeBackslashes(name))
				}
			}
		case "upperdir", "workdir":
			names = append(names, unescapeBackslashes(value))
		case "lowerdir+", "datadir+":
			names = append(names, value)
		}
	}
	return names
}

// splitEscaped splits at each separator that no backslash escapes, and keeps the backslashes.
func splitEscaped(text string, separator byte) (parts []string) {
	start := 0
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '\\':
			i++
		case separator:
			parts = append(parts, text[start:i])
			start = i + 1
		}
	}
	return append(parts, text[start:])
}

func unescapeBackslashes(text string) string {
	var plain strings.Builder
	for i := 0; i < len(text); i++ {
		if text[i] == '\\' {
			i++
		}
		if i < len(text) {
			plain.WriteByte(text[i])
		}
	}
	return plain.String()
}

// unescapeOctal undoes the mount table's escapes, such as \040 for a space. The mountinfo package leaves them in options.
func unescapeOctal(text string) string {
	var plain strings.Builder
	for i := 0; i < len(text); i++ {
		c := text[i]
		if c == '\\' && i+3 < len(text) {
			if code, err := strconv.ParseUint(text[i+1:i+4], 8, 8); err == nil {
				c = byte(code)
				i += 3
			}
		}
		plain.WriteByte(c)
	}
	return plain.String()
}

// maxVerified is how many names at the top of an overlay VerifyLayers compares.
const maxVerified = 64

// VerifyLayers fails if the top of an overlay shows a file that is in none of its layers. The kernel
// records only the names that layers had, and a symlink among them may have been pointed elsewhere since.
func (n *Resolver) VerifyLayers(l policy.Location) error {
	m := n.mountOn(l.Device)
	if m == nil || m.FSType != "overlay" || m.Root != "/" || n.table.mountOf(m.Mountpoint) != m {
		return nil // its top cannot be seen
	}
	list := n.layers[l.Device]
	if list.verified {
		return nil
	}
	top, err := os.Open(m.Mountpoint)
	if err != nil {
		return err
	}
	defer top.Close()
	names, err := top.Readdirnames(maxVerified)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if err := n.charge(0, len(names)*len(list.layers)); err != nil {
		return err
	}
	for _, name := range names {
		shown := path.Join(m.Mountpoint, name)
		if !slices.ContainsFunc(list.layers, func(layer policy.Layer) bool { return couldShow(shown, path.Join(layer.Path, name)) }) {
			return fmt.Errorf("%s is in none of the directories that its layers' names lead to now", shown)
		}
	}
	list.verified = true
	n.layers[l.Device] = list
	return nil
}

// couldShow reports whether a file of an overlay can be the given file of a layer. An overlay has
// device and inode numbers of its own, but passes on the time of a file's birth, which nobody can set.
func couldShow(inOverlay, inLayer string) bool {
	const flags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT
	var shown, stored unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, inOverlay, flags, unix.STATX_BTIME, &shown); err != nil {
		return errors.Is(err, unix.ENOENT) // it has been removed meanwhile
	}
	if shown.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return true // a mount covers it
	}
	if unix.Statx(unix.AT_FDCWD, inLayer, flags, unix.STATX_BTIME, &stored) != nil {
		return false
	}
	return stored.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 || shown.Btime == stored.Btime
}
