package policy_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

// twoRules returns the warnings for a rule that gives the default profile, above one that gives another.
func twoRules(t *testing.T, upper, upperProfile, lower, lowerProfile string) string {
	const rule = "\n[[rules]]\nmatch = { %s }\nprofile = '%s'"
	text := upperProfile + "\n[profiles.lower]\n" + lowerProfile
	text += fmt.Sprintf(rule, upper, "sandboxed")
	text += fmt.Sprintf(rule, lower, "lower")
	return fmt.Sprint(withProfile(t, text).Warnings())
}

func TestARuleThatLetsAnAuthorOptOutIsWarnedOf(t *testing.T) {
	const optOut, none = "rule 1 lets a workload's author opt out of rule 2 on line 9, and gain weaker isolation", "[]"
	for _, c := range []struct{ upper, lower, want string }{
		{"annotations.fast = 'yes'", "pod_namespace = 'tenants'", optOut},
		{"annotations.fast = 'yes'", "namespace = 'ci'", optOut},
		{"annotations.fast = 'yes'", "pod_namespace = '*'", optOut},
		{"runtime = '*-fast.v1'", "pod_namespace = 'tenants'", optOut},
		{"namespace = 'k8s.io', annotations.fast = 'yes'", "pod_namespace = 'tenants'", optOut},
		{"pod_namespace = 't*', annotations.fast = 'yes'", "pod_namespace = 'tenant-*'", optOut},
		{"pod_namespace = '*-dev', annotations.fast = 'yes'", "pod_namespace = 'bank-*'", optOut},
		{"namespace = 'k8s.io'", "pod_namespace = 'tenants'",
			"rule 2 can never match: rule 1 on line 6 matches all that it does"},

		{"pod_namespace = 'tenants'", "annotations.fast = 'yes'", none},
		{"annotations.fast = 'yes'", "annotations.safe = 'yes'", none},
		{"namespace = 'moby', annotations.fast = 'yes'", "pod_namespace = 'tenants'", none},
		{"pod_namespace = 'dev-*', annotations.fast = 'yes'", "pod_namespace = 'bank-*'", none},
		{"annotations.tier = 'fast'", "namespace = 'ci', annotations.tier = 'safe'", none},
		// The operator made an exception for these namespaces.
		{"pod_namespace = 'tenant-a', annotations.fast = 'yes'", "pod_namespace = 'tenant-*'", none},
		{"pod_namespace = 'dev', annotations.fast = 'yes'", "namespace = 'k8s.io'", none},
	} {
		assert.Contains(t, twoRules(t, c.upper, "", c.lower, "backends = ['firecracker']"), c.want, "%s above %s", c.upper,
			c.lower)
	}
}

func TestEachSettingCanMakeAProfileLooser(t *testing.T) {
	const writes, public = "monitor.events = ['write']\n", "network.egress = 'public'\n"
	for _, c := range []struct{ loose, strict string }{
		{"backends = ['gvisor', 'runc']", ""},
		{"", "traits = ['generated-code']"},
		{"", "rootfs = 'ephemeral'"},
		{"gpu = true", ""},
		{"mode = 'audit'", ""},
		{"waive = ['mount.allow']", ""},
		{"", "limits.memory = '1GiB'"},
		{"limits.cpus = 2", "limits.cpus = 1"},
		{"", "limits.pids = 9"},
		{"", "limits.disk = '1GiB'"},
		{"", "limits.lifetime = '1h'"},
		{"", public},
		{public + "network.allow = ['10.0.0.0/8']", public},
		{public + "network.resolvers = ['10.0.0.1']", public},
		{"mounts.allow = ['/srv']", "mounts.allow = ['/srv/a']"},
		{"traits = ['tool-authority']\nmounts.allow = ['/srv']", "traits = ['tool-authority']"},
		{"capabilities.allow = ['SYS_NICE']", ""},
		{"hooks.allow = ['/opt/a']", ""},
		{"loggers.allow = ['/opt/a']", ""},
		{"annotations.allow = ['a']", ""},
		{"", writes},
		{"", "monitor.rules = [{ event = 'exec', action = 'kill' }]"},
		{writes + "monitor.paths = ['/a']", writes},
		{writes, writes + "monitor.redact = ['x']"},
		{writes, writes + "monitor.on_flood = 'kill'"},
	} {
		const upper, lower = "annotations.fast = 'yes'", "pod_namespace = 'tenants'"
		assert.Contains(t, twoRules(t, upper, c.loose, lower, c.strict), "opt out", "%s above %s", c.loose, c.strict)
		assert.Equal(t, "[]", twoRules(t, upper, c.strict, lower, c.strict))
	}
	// A smaller budget loses events, and a larger one takes more of the disk.
	for _, size := range []string{"1MiB", "1GiB"} {
		assert.Contains(t,
			twoRules(t, "runtime = '*-a.v1'", writes+"monitor.max_log = '"+size+"'", "namespace = 'ci'", writes), "opt out")
	}
}
