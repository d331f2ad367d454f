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

func TestLimitsAreReadBack(t *testing.T) {
	type files = map[string]string
	memory := limits.Limits{Memory: 8192, MemoryAndSwap: 12288}
	cpu := limits.Limits{CPUQuota: 12_300}
	for name, c := range map[string]struct {
		unified bool
		files   files
		want    limits.Limits
		problem string
	}{
		"no limits":             {want: limits.Limits{Memory: -1, MemoryAndSwap: -1, CPUQuota: -1, Pids: -1}},
		"no controller":         {want: limits.Limits{Pids: 5}, problem: "5 on pids"},
		"v1 memory":             {false, files{"memory.limit_in_bytes": "8192", "memory.memsw.limit_in_bytes": "12288"}, memory, ""},
		"v1 memory unlimited":   {false, files{"memory.limit_in_bytes": "9223372036854771712"}, memory, "has no limit"},
		"v1 swap too high":      {false, files{"memory.limit_in_bytes": "8192", "memory.memsw.limit_in_bytes": "16384"}, memory, "has 16KiB"},
		"v1 no swap accounting": {false, files{"memory.limit_in_bytes": "8192"}, memory, ""},
		"v1 CPU":                {false, files{"cpu.cfs_quota_us": "6150", "cpu.cfs_period_us": "50000"}, cpu, ""},
		"v1 CPU unlimited":      {false, files{"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, cpu, "0.123 on cpus"},
		"v2 memory":             {true, files{"memory.max": "8192", "memory.swap.max": "4096"}, memory, ""},
		"v2 swap unlimited":     {true, files{"memory.max": "8192", "memory.swap.max": "max"}, memory, "on memory with swap"},
		"v2 no swap accounting": {true, files{"memory.max": "8192"}, memory, ""},
		"v2 CPU under systemd":  {true, files{"cpu.max": "13000 100000"}, cpu, ""},
		"v2 CPU too high":       {true, files{"cpu.max": "13000 50000"}, cpu, "has 0.26"},
		"v2 no CPU controller":  {true, nil, cpu, "has no limit"},
		"the parent's limit":    {true, files{"pids.max": "max", "../pids.max": "5"}, limits.Limits{Pids: 5}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			dir := filepath.Join(t.TempDir(), "container")
			require.NoError(t, os.Mkdir(dir, 0o700))
			for _, group := range []string{dir, filepath.Dir(dir)} {
				require.NoError(t, os.WriteFile(filepath.Join(group, "cgroup.procs"), nil, 0o600))
			}
			for file, text := range c.files {
				require.NoError(t, os.WriteFile(filepath.Join(dir, file), []byte(text+"\n"), 0o600))
			}
			err := hierarchy{c.unified, func(string) string { return dir }}.verify(c.want)
			if c.problem == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, c.problem)
			}
		})
	}
}

func FuzzParseLimit(f *testing.F) {
	f.Add("4096")
	f.Add("max")
	f.Fuzz(func(t *testing.T, text string) {
		if limit := parseLimit(text); limit != unlimited {
			n, err := strconv.ParseInt(text, 10, 64)
			require.NoError(t, err)
			require.GreaterOrEqual(t, n, int64(0))
		}
	})
}
