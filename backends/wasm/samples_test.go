package wasm

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/solo"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// releases are the directories of samples in testdata.
var releases = []string{"first-release", "current"}

func readSample(t *testing.T, path ...string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", filepath.Join(path...)))
	require.NoError(t, err)
	return data
}

// sampleConfig returns the config that this release makes from testdata/spec.json.
func sampleConfig(t *testing.T) *protocol.Config {
	t.Helper()
	var spec specs.Spec
	require.NoError(t, json.Unmarshal(readSample(t, "spec.json"), &spec))
	req := &backends.CreateRequest{
		Instance: backends.Instance{Bundle: "/run/containerd/io.containerd.runtime.v2.task/default/tool"},
		Decision: &policy.Decision{Spec: &spec, Module: "/tool.wasm"},
	}
	config, err := runnerConfig(req, New().(backend).cache.Dir)
	require.NoError(t, err)
	return config
}

func TestConfigMatchesTheCurrentSample(t *testing.T) {
	line, err := protocol.Runner.EncodeConfig(sampleConfig(t))
	require.NoError(t, err)
	require.Equal(t, string(readSample(t, "current", "config.json")), string(line))
}

func TestConfigOfEveryReleaseDecodesWhole(t *testing.T) {
	for _, release := range releases {
		config, err := protocol.Runner.DecodeConfig(readSample(t, release, "config.json"))
		require.NoError(t, err, release)
		require.Equal(t, sampleConfig(t), config, release)
	}
}

func TestReportsOfEveryReleaseDecodeWhole(t *testing.T) {
	for _, release := range releases {
		decoder := json.NewDecoder(bytes.NewReader(append(
			readSample(t, release, "reports.jsonl"),
			readSample(t, release, "failure.json")...,
		)))
		decoder.DisallowUnknownFields()

		var loaded, ready, failed protocol.Report
		require.NoError(t, decoder.Decode(&loaded), release)
		require.NoError(t, decoder.Decode(&ready), release)
		require.NoError(t, decoder.Decode(&failed), release)
		require.Len(t, loaded.Digest, 64, release)
		require.True(t, ready.Compiled, release)
		require.Equal(t, `exec: "/tool.wasm": no such file or directory`, failed.Error, release)
	}
}

func TestRecordKeepsItsFormat(t *testing.T) {
	for _, release := range releases {
		runner, err := solo.ReadRecord(filepath.Join("testdata", release))
		require.NoError(t, err, release)
		require.Equal(t, proc.Identity{Pid: 1610, Started: 189491}, runner, release)

		bundle := t.TempDir()
		require.NoError(t, solo.WriteRecord(bundle, runner))
		written, err := os.ReadFile(filepath.Join(bundle, "wasm.json"))
		require.NoError(t, err)
		require.Equal(t, string(readSample(t, release, "wasm.json")), string(written), release)
	}
}
