package admission

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCharDriversLeaveOutBlockDevices(t *testing.T) {
	const text = "Character devices:\n  1 mem\n195 nvidia\n195 nvidiactl\n243 nvme\n\nBlock devices:\n243 nvidia\n"
	assert.Equal(t, map[int64][]string{1: {"mem"}, 195: {"nvidia", "nvidiactl"}, 243: {"nvme"}}, parseCharDrivers(text))
}

func FuzzCharDrivers(f *testing.F) {
	f.Add("Character devices:\n  1 mem\n")
	f.Fuzz(func(t *testing.T, text string) {
		assert.Equal(t, parseCharDrivers(text+"\n"), parseCharDrivers(text+"\nBlock devices:\n243 nvidia\n"))
	})
}

func TestCgroupNames(t *testing.T) {
	for cgroupsPath, want := range map[string][]string{
		"":                        {"id", "/id"},
		"/system.slice":           {"/system.slice"},
		"a/b":                     {"a/b"},
		":docker:1":               {"/system.slice/docker-1.scope"},
		"a-b.slice:cri:1":         {"/a.slice/a-b.slice/cri-1.scope"},
		"-.slice:x:user-10.slice": {"/x-user-10.slice.scope", "/user-10.slice", "/user.slice/user-10.slice"},
	} {
		assert.Equal(t, want, cgroupNames(cgroupsPath, "id"), cgroupsPath)
	}
}

func TestAProgramIsNotFoundThroughAMagicLinkToARoot(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	program, err := describeProgram(fmt.Sprintf("/proc/%d/exe", os.Getpid()))
	require.NoError(t, err)
	assert.Equal(t, self, program.Path)
	_, err = describeProgram(fmt.Sprintf("/proc/%d/root%s", os.Getpid(), self))
	require.Error(t, err)
}
