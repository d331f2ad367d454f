package install

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/ctdconfig"
)

func writeTree(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o640))
	}
	return dir
}

func readTree(t *testing.T, dir string) map[string]string {
	files := map[string]string{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if text, readErr := os.ReadFile(path); err == nil && (readErr == nil || !entry.IsDir()) {
			files[strings.TrimPrefix(path, dir+"/")] = string(text)
		}
		return err
	}))
	return files
}

func options(t *testing.T, etc string) Options {
	source := map[string]string{"lib/bulkhead/guest/initrd": "guest"}
	for _, name := range programs {
		source["bin/"+name] = name
	}
	return Options{Source: writeTree(t, source) + "/bin", Prefix: t.TempDir(), Policy: t.TempDir() + "/policy.toml", ContainerdConfig: etc + "/config.toml"}
}

func carryOut(t *testing.T, plan func(Options) (*Plan, error), o Options) *Plan {
	p, err := plan(o)
	require.NoError(t, err)
	for _, step := range p.Steps {
		require.NoError(t, step.Do())
	}
	return p
}

const criV2 = "[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = 'mine' # keep this\n"

func TestInstallKeepsTheOperatorsTextAndCanBeRepeatedAndUndone(t *testing.T) {
	for name, c := range map[string]struct {
		files   map[string]string
		written string
	}{
		"no file":             {map[string]string{}, "config.toml"},
		"only comments":       {map[string]string{"config.toml": "# nothing\n"}, "config.toml"},
		"version 2":           {map[string]string{"config.toml": "version = 2\nimports = ['conf.d/*.toml']\n" + criV2}, "config.toml"},
		"CRI in an import":    {map[string]string{"config.toml": "version = 2\nimports = ['conf.d/*.toml']\n", "conf.d/cri.toml": criV2}, "conf.d/cri.toml"},
		"version 3":           {map[string]string{"config.toml": "# mine\nversion = 3\n[debug]\nlevel = 'info'\n"}, "conf.d/bulkhead.toml"},
		"a folder of imports": {map[string]string{"config.toml": "version = 3\nimports = ['more/*.toml']\n"}, "more/bulkhead.toml"},
		"other imports":       {map[string]string{"config.toml": "version = 3\nimports = []\n"}, "config.toml"},
	} {
		t.Run(name, func(t *testing.T) {
			etc := writeTree(t, c.files)
			o := options(t, etc)
			o.Classes = []string{"agent"}
			assert.True(t, carryOut(t, Install, o).Restart)
			config, err := ctdconfig.Load(o.ContainerdConfig)
			require.NoError(t, err)
			assert.Equal(t, "io.containerd.bulkhead-agent.v1", config.Runtimes["bulkhead-agent"].Type)
			assert.Equal(t, []string{"io.bulkhead.*"}, config.Runtimes["bulkhead"].PodAnnotations)
			after := readTree(t, etc)
			assert.Contains(t, after[c.written], ctdconfig.RuntimeTable(ctdconfig.Plugin(config.Version), "bulkhead"))
			for name, text := range c.files {
				assert.Contains(t, after[name], text)
			}
			assert.Subset(t, slices.Collect(maps.Keys(readTree(t, o.Prefix))), []string{"bin/containerd-shim-bulkhead-agent-v1", "lib/bulkhead/guest/initrd"})

			o.Classes = nil
			require.NoError(t, os.WriteFile(o.Policy, []byte("edited"), 0o600))
			assert.Empty(t, carryOut(t, Install, o).Steps)

			carryOut(t, Uninstall, o)
			assert.Equal(t, c.files, readTree(t, etc))
			assert.Empty(t, readTree(t, o.Prefix))
			assert.FileExists(t, o.Policy)
		})
	}
}

func TestAConfigurationThatIsNotForInstallToChangeStays(t *testing.T) {
	for note, text := range map[string]string{
		"has no version": "disabled_plugins = ['cri']\n",
		"is yours":       "version = 3\n" + ctdconfig.RuntimeTable(ctdconfig.Plugin(3), "bulkhead") + "\nruntime_type = 'io.containerd.bulkhead.v1'\n",
	} {
		files := map[string]string{"config.toml": text}
		etc := writeTree(t, files)
		assert.Contains(t, carryOut(t, Install, options(t, etc)).Notes[0], note)
		assert.Equal(t, files, readTree(t, etc))
	}
	for problem, text := range map[string]string{"line 2": "version = 2\nbroken", "add this by hand": "version = 2\nplugins = { a = {} }\n"} {
		_, err := Install(options(t, writeTree(t, map[string]string{"config.toml": text})))
		assert.ErrorContains(t, err, problem)
	}
}
