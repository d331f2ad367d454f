package cgroup

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyACgroupNamedAfterTheContainerIsPurged(t *testing.T) {
	for _, test := range []struct {
		cgroupsPath string
		systemd     bool
		want        string // It is empty for a cgroup that must be left alone.
	}{
		{"/default/id", false, "/default/id"},
		{"/default", false, ""},
		{"default/id", false, ""},
		{"", false, ""},
		{":docker:id", true, "/system.slice/docker-id.scope"},
		{"a-b.slice:cri:id", true, "/a.slice/a-b.slice/cri-id.scope"},
		{"a.slice:cri:other", true, ""},
		{"no-suffix:cri:id", true, ""},
		{"/default/id", true, ""},
	} {
		path, owned := ownedPath(test.cgroupsPath, "id", test.systemd)
		assert.Equal(t, test.want != "", owned, test.cgroupsPath)
		if owned {
			assert.Equal(t, test.want, path)
		}
	}
}
