package cgroup

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

type files = map[string]string

// fakeCgroup returns a reader for a directory that looks like a cgroup with a parent, and that holds the given files.
func fakeCgroup(t *testing.T, unified bool, contents files) limitReader {
	t.Helper()
	parent := t.TempDir()
	dir := filepath.Join(parent, "container")
	require.NoError(t, os.Mkdir(dir, 0o700))

	for _, group := range []string{parent, dir} {
		require.NoError(t, os.WriteFile(filepath.Join(group, "cgroup.procs"), nil, 0o600))
	}
	for name, text := range contents {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text+"\n"), 0o600))
	}
	return limitReader{unified: unified, dir: func(string) string { return dir }}
}

func TestVerifyLimits(t *testing.T) {
	const (
		v1 = false
		v2 = true

		memoryV1 = "memory.limit_in_bytes"
		memswV1  = "memory.memsw.limit_in_bytes"
	)
	memory := limits.Limits{Memory: 8192, MemoryAndSwap: 12288}
	cpu := limits.Limits{CPUQuota: 12_300}
	pids := limits.Limits{Pids: 5}

	for name, test := range map[string]struct {
		unified bool
		files   files
		want    limits.Limits
		wantErr string
	}{
		"no limits":             {v1, nil, limits.Limits{Memory: -1, MemoryAndSwap: -1, CPUQuota: -1, Pids: -1}, ""},
		"no controller":         {v1, nil, pids, "5 on pids"},
		"v1 memory":             {v1, files{memoryV1: "8192", memswV1: "12288"}, memory, ""},
		"v1 memory unlimited":   {v1, files{memoryV1: "9223372036854771712"}, memory, "has no limit"},
		"v1 swap too high":      {v1, files{memoryV1: "8192", memswV1: "16384"}, memory, "has 16KiB"},
		"v1 no swap accounting": {v1, files{memoryV1: "8192"}, memory, ""},
		"v1 CPU":                {v1, files{"cpu.cfs_quota_us": "6150", "cpu.cfs_period_us": "50000"}, cpu, ""},
		"v1 CPU unlimited":      {v1, files{"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, cpu, "0.123 on cpus"},
		"v2 memory":             {v2, files{"memory.max": "8192", "memory.swap.max": "4096"}, memory, ""},
		"v2 swap unlimited":     {v2, files{"memory.max": "8192", "memory.swap.max": "max"}, memory, "on memory with swap"},
		"v2 no swap accounting": {v2, files{"memory.max": "8192"}, memory, ""},
		"v2 CPU under systemd":  {v2, files{"cpu.max": "13000 100000"}, cpu, ""},
		"v2 CPU too high":       {v2, files{"cpu.max": "13000 50000"}, cpu, "has 0.26"},
		"v2 no CPU controller":  {v2, nil, cpu, "has no limit"},
		"the parent's limit":    {v2, files{"pids.max": "max", "../pids.max": "5"}, pids, ""},
	} {
		t.Run(name, func(t *testing.T) {
			err := fakeCgroup(t, test.unified, test.files).verify(test.want)
			if test.wantErr == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, test.wantErr)
			}
		})
	}
}

func FuzzParseLimit(f *testing.F) {
	f.Add("4096")
	f.Add("max")
	f.Fuzz(func(t *testing.T, text string) {
		if parseLimit(text) == unlimited {
			return
		}
		n, err := strconv.ParseInt(text, 10, 64)
		require.NoError(t, err)
		require.GreaterOrEqual(t, n, int64(0))
	})
}
