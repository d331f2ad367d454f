package mounts

import (
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOverlayLayersComeFromTheMountOptions(t *testing.T) {
	for options, want := range map[string][]string{
		"rw,lowerdir=/a:/b,upperdir=/u,workdir=/w,uuid=on": {"/a", "/b", "/u", "/w"},
		`lowerdir=/a\134:b:/c\134\054d\040e::/data`:        {"/a:b", "/c,d e", "/data"},
		`lowerdir+=/a:b,lowerdir+=/c\134d,datadir+=/e`:     {"/a:b", `/c\d`, "/e"},
		`lowerdir=/.s\134sh,upperdir=/u\134:v`:             {"/.ssh", "/u:v"},
	} {
		got, err := layerPaths(&mountinfo.Info{FSType: "overlay", VFSOptions: options})
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestOtherLayersComeFromTheMountSource(t *testing.T) {
	dir := t.TempDir()
	for _, fsType := range []string{"ecryptfs", "fuse", "fuse.mergerfs"} {
		got, err := layerPaths(&mountinfo.Info{FSType: fsType, Source: dir})
		require.NoError(t, err)
		assert.Equal(t, []string{dir}, got, fsType)
	}
}

func TestAStackedFilesystemWithUnknownLayersIsAnError(t *testing.T) {
	for _, fsType := range []string{"overlay", "aufs", "fuse.fuse-overlayfs"} {
		_, err := layerPaths(&mountinfo.Info{FSType: fsType, VFSOptions: "rw"})
		require.Error(t, err, fsType)
	}
}

// FuzzLayerNames checks that no options make the parser panic, and that any path survives both overlayfs's escaping
// and the mount table's.
func FuzzLayerNames(f *testing.F) {
	f.Add(`/a b:c,d\134\`)
	escapeForOverlay := strings.NewReplacer(`\`, `\\`, ":", `\:`, ",", `\,`).Replace
	escapeForTable := strings.NewReplacer(`\`, `\134`, ",", `\054`, " ", `\040`).Replace

	f.Fuzz(func(t *testing.T, text string) {
		_, _ = layerPaths(&mountinfo.Info{FSType: "overlay", VFSOptions: text})

		path := "/" + text
		options := "lowerdir=" + escapeForTable(escapeForOverlay(path)) + ":/b,lowerdir+=" + escapeForTable(path)
		got, err := layerPaths(&mountinfo.Info{FSType: "overlay", VFSOptions: options})
		require.NoError(t, err)
		require.Equal(t, []string{path, "/b", path}, got)
	})
}
