package doctor

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/ctdconfig"
)

func examine(t *testing.T, config, dropIn string) []Finding {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.toml"), []byte(config), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "bulkhead.conf"), []byte(dropIn), 0o600))
	_, findings := examineContainerd(filepath.Join(dir, "config.toml"))
	return findings
}

func TestTheFixForAMissingRuntimeWorks(t *testing.T) {
	for version, plugin := range map[string]string{"2": ctdconfig.Plugin(2), "3": ctdconfig.Plugin(3)} {
		config := "version = " + version + "\nimports = ['*.conf']\n[plugins.'io.containerd.other']\nkey = 1\n"
		findings := examine(t, config, "")
		require.Len(t, findings, 1)
		require.Equal(t, Warning, findings[0].Status)
		_, snippet, _ := strings.Cut(findings[0].Fix, "\n")
		assert.Contains(t, snippet, plugin)
		assert.Equal(t, OK, examine(t, config+snippet, "")[0].Status)
		assert.Equal(t, OK, examine(t, config, snippet)[0].Status, "as a drop-in")
	}
}

func TestProblemsInTheConfiguration(t *testing.T) {
	runtime := ctdconfig.RuntimeTable(ctdconfig.Plugin(3), "b") + "\nruntime_type = 'io.containerd.bulkhead.v1'\n"
	for config, want := range map[string]string{
		runtime: "problem containerd drops io.bulkhead.backend, io.bulkhead.traits, io.bulkhead.egress",
		runtime + "pod_annotations = ['io.bulkhead.backend', 'io.bulkhead.egress']":        "problem containerd drops io.bulkhead.traits,",
		runtime + "pod_annotations = ['*']":                                                "warning containerd passes on every annotation",
		runtime + ctdconfig.AnnotationsLine + "\noptions.SystemdCgroup = true":             "warning with an options table",
		"disabled_plugins = ['cri']\n" + runtime + ctdconfig.AnnotationsLine:               "warning CRI is turned off",
		strings.Replace(runtime, "bulkhead.v1", "bulkhead", 1) + ctdconfig.AnnotationsLine: "problem io.containerd.bulkhead is not a runtime name",
		"version = 3\n[broken": "config.toml, line 2",
	} {
		findings := examine(t, config, "")
		last := findings[len(findings)-1]
		assert.Contains(t, string(last.Status)+" "+last.Message, want)
		assert.NotEmpty(t, last.Fix)
	}
}
