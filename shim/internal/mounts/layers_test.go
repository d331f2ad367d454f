package mounts

import (
	"fmt"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLayerNames(t *testing.T) {
	for options, want := range map[string][]string{
		"rw,lowerdir=/a:/b,upperdir=/u,workdir=/w,uuid=on": {"/a", "/b", "/u", "/w"},
		`lowerdir=/a\134:b:/c\134\054d\040e::/data`:        {"/a:b", "/c,d e", "/data"},
		`lowerdir+=/a:b,lowerdir+=/c\134d,datadir+=/e`:     {"/a:b", `/c\d`, "/e"},
		`lowerdir=/.s\134sh,upperdir=/u\134:v`:             {"/.ssh", "/u:v"},
	} {
		got, err := layerNames(&mountinfo.Info{FSType: "overlay", VFSOptions: options})
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	dir := t.TempDir()
	for _, fsType := range []string{"ecryptfs", "fuse", "fuse.mergerfs"} {
		got, err := layerNames(&mountinfo.Info{FSType: fsType, Source: dir})
		require.NoError(t, err)
		assert.Equal(t, []string{dir}, got, fsType)
	}
	for _, fsType := range []string{"overlay", "aufs", "fuse.fuse-overlayfs"} {
		_, err := layerNames(&mountinfo.Info{FSType: fsType, VFSOptions: "rw"})
		require.Error(t, err, fsType)
	}
}

// FuzzLayerNames holds that any text can be parsed, and that any name survives both kinds of escaping.
func FuzzLayerNames(f *testing.F) {
	f.Add(`/a b:c,d\134\`)
	forOverlay := strings.NewReplacer(`\`, `\\`, ":", `\:`, ",", `\,`)
	forTable := strings.NewReplacer(`\`, `\134`, ",", `\054`, " ", `\040`)
	f.Fuzz(func(t *testing.T, text string) {
		_, _ = layerNames(&mountinfo.Info{FSType: "overlay", VFSOptions: text})
		name := "/" + text
		options := "lowerdir=" + forTable.Replace(forOverlay.Replace(name)) + ":/b,lowerdir+=" + forTable.Replace(name)
		got, err := layerNames(&mountinfo.Info{FSType: "overlay", VFSOptions: options})
		require.NoError(t, err)
		require.Equal(t, []string{name, "/b", name}, got)
	})
}

func TestLocatingIsBounded(t *testing.T) {
	var node Resolver
	deep := t.TempDir() + strings.Repeat("/a", 1900)
	node.Locate(deep)
	require.NoError(t, node.Err())
	for i := range 1000 {
		node.Locate(fmt.Sprint(deep, i))
	}
	require.ErrorContains(t, node.Err(), "use fewer or shorter paths")
	assert.Less(t, node.pathBytes, maxPathBytes+len(deep)+10)
}
