package policy_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func TestAnInvalidMonitorRuleIsAnError(t *testing.T) {
	for rule, problem := range map[string]string{
		"event = 'exec'":                                       "needs an event and an action",
		"event = 'exec', action = 'kil'":                       "kill",
		"event = 'exec', action = 'log', address = '10.0.0.1'": "a rule on exec has no address",
		"event = 'exec', action = 'log', program = []":         "program is empty",
		"event = 'exec', action = 'log', count = 5":            "both halves of a threshold",
		"event = 'cpu', action = 'log'":                        "both halves of a threshold",
		"event = 'connect', action = 'log', address = 'a.b'":   "not an address or a CIDR",
	} {
		_, err := policy.Parse([]byte("version = 1\nprofiles.sandboxed.monitor.rules = [{ " + rule + " }]"))
		assert.ErrorContains(t, err, problem, rule)
	}
}

func TestWhatCannotBeDeniedIsRefusedInEveryMode(t *testing.T) {
	for rule, admitted := range map[string]bool{
		"event = 'exec', program = '/usr/bin/curl'":             true,
		"event = 'exec', program = '/usr/bin/*'":                false,
		"event = 'exec', program = 'curl'":                      false,
		"event = 'exec', program = '/dev/shm/tool'":             false,
		"event = 'exec', program = '/usr/bin/curl', args = 'x'": false,
		"event = 'connect'":                                     false,
		"event = 'write', path = '/etc/passwd'":                 false,
	} {
		d := admit(t, withProfile(t, "mode = 'audit'\nmonitor.rules = [{ action = 'deny', "+rule+" }]"), "ctr-plain")
		assert.Equal(t, admitted, d.Admitted(), rule)
	}
	p := withProfile(t, "mode = 'audit'\nmonitor.rules = [{ action = 'deny', event = 'exec', program = '/bin/nc' }]")
	assert.False(t, admit(t, p, "ctr-privileged").Admitted())
}
