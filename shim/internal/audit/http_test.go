package audit

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

func TestAnHTTPRecordHasEachFieldOfItsExchange(t *testing.T) {
	line, err := json.Marshal(HTTPRecord(network.Exchange{
		Action: network.Blocked, Method: "POST", Host: "a.test", Port: 443, Path: "/mcp", Status: 200, Rule: "http.mcp_tools",
		Secrets: []string{"KEY"}, Tools: []string{"delete"}, Detail: "why", Dropped: 3,
	}))
	require.NoError(t, err)
	assert.JSONEq(t, `{"version": 0, "time": "0001-01-01T00:00:00Z", "namespace": "", "id": "", "profile": "", "backend": "",
		"event": "http", "action": "blocked", "method": "POST", "host": "a.test", "port": 443, "path": "/mcp", "status": 200,
		"rule": "http.mcp_tools", "secrets": ["KEY"], "tools": ["delete"], "detail": "why", "dropped": 3}`, string(line))
}
