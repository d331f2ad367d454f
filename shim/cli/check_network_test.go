package cli

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCheckAndValidateShowTheNetworkSettings(t *testing.T) {
	path := writeTempFile(t, "policy.toml", `version = 1
[profiles.sandboxed.network]
learn = true
allow = ["a.test:443"]
presets = ["python", "go"]
allow_private = ["db:5432"]
deny = ["b.test"]
proxy = "http://[fd00::1]:3128"
no_proxy = [".corp.test"]
proxy_auth_file = "/etc/bulkhead/auth"`)
	const spec = specDir + "ctr-plain.json"

	stdout, _, _ := runBulkhead(t, "check", "--offline", "--policy", path, spec)
	assert.Contains(t, stdout, "network      presets: go, python\n")
	assert.Contains(t, stdout, "network      proxy: http://[fd00::1]:3128\n")
	assert.Contains(t, stdout, "(network.learn)")

	stdout, _, _ = runBulkhead(t, "check", "--offline", "--json", "--policy", path, spec)
	var report map[string]json.RawMessage
	require.NoError(t, json.Unmarshal([]byte(stdout), &report))
	assert.JSONEq(t, `{"allow": ["a.test:443"], "presets": ["go", "python"], "allow_private": ["db:5432"],
		"deny": ["b.test"], "learn": true, "proxy": "http://[fd00::1]:3128", "no_proxy": ["*.corp.test"],
		"proxy_auth_file": "/etc/bulkhead/auth"}`, string(report["network"]))

	stdout, _, _ = runBulkhead(t, "check", "--offline", "--json", spec)
	assert.NotContains(t, stdout, `"network"`)

	_, stderr, status := runBulkhead(t, "policy", "validate", path)
	assert.Zero(t, status)
	assert.Contains(t, stderr, "warning: network.learn is on")
}
