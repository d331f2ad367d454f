package integration

import (
	"os"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAVMRunsSetuidProgramsInAHostMountButLeavesNone(t *testing.T) {
	h := vmHost(t, "")
	work := t.TempDir()
	require.NoError(t, os.Chmod(work, 0o755))
	shell(t, "cd "+work+"; cp "+toolsDir+"/probe installed; echo old >changed; chmod 4755 installed changed")
	c := h.startIdle(bind(work, "/work"), oci.WithNewPrivileges)
	assert.Equal(t, result{stdout: "0\n"}, c.execAsUser("/work/installed show euid", false))

	assert.Equal(t, result{stdout: "6755\n"}, c.exec(`set -e
		echo text >/image; chmod 6755 /image; stat -c %a /image
		cd /work; cp -p /image copied; touch made; chmod 6755 made; echo new >>changed; mkdir dir; chmod 2775 dir`))
	assert.Equal(t, "changed 755\ncopied 755\ndir 2775\ninstalled 4755\nmade 755\n",
		runCommand(nil, "sh", "-c", "cd "+work+"; stat -c '%n %a' *").stdout)
}
