package egress

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

const open, public, allowlist, none = policy.EgressOpen, policy.EgressPublic, policy.EgressAllowlist, policy.EgressNone

// testScope is that of a sandbox in 198.51.100.0/24, on a host with the address 10.0.0.1.
var testScope = NewScope(parsePrefixes("10.0.0.1/32"), parsePrefixes("198.51.100.7/24"))

func entries(t *testing.T, texts ...string) []policy.Destination {
	var list []policy.Destination
	for _, text := range texts {
		destination, err := policy.ParseDestination(text)
		require.NoError(t, err)
		list = append(list, destination)
	}
	return list
}

func target(name, address string, port uint16) Target {
	parsed, _ := netip.ParseAddr(address)
	return Target{Name: name, Address: parsed, Port: port}
}

func testRules(t *testing.T) Rules {
	return Rules{Network: policy.Network{
		Allow:        entries(t, "site.test:443", "*.wild.test", "10.0.5.0/24:5432"),
		Presets:      []policy.Preset{{Name: "tool", Entries: entries(t, "index.test:443")}},
		AllowPrivate: entries(t, "db:5432", "10.0.0.0/24:7"),
		Deny:         entries(t, "bad.wild.test", "ssh.wild.test:22", "203.0.113.66", "10.0.5.66"),
	}}
}

func TestScope(t *testing.T) {
	for _, text := range []string{"203.0.113.1", "172.32.0.1", "100.128.0.1", "2001:db8::1", "64:ff9b::203.0.113.1"} {
		assert.True(t, testScope.IsPublic(netip.MustParseAddr(text)), text)
	}
	for _, text := range []string{"172.31.0.1", "100.64.0.1", "fd00:9::5", "198.51.100.200", "64:ff9b::198.51.100.1"} {
		address := netip.MustParseAddr(text)
		assert.False(t, testScope.IsPublic(address) || testScope.IsReserved(address), "%s is private", text)
	}
	for _, text := range []string{
		// Cloud metadata services.
		"169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254", "fd20:ce::254",
		// Special ranges, and the host.
		"0.0.0.0", "127.1.1.1", "255.255.255.255", "::1", "fe80::1", "ff02::1", "10.0.0.1",
		// IPv6 forms of IPv4 addresses.
		"::ffff:10.0.0.9", "64:ff9b::169.254.169.254", "64:ff9b::10.0.0.1", "2002:a00:1::",
	} {
		assert.True(t, testScope.IsReserved(netip.MustParseAddr(text)), text)
	}
}

func TestConnect(t *testing.T) {
	judge := NewJudge(testRules(t), testScope)
	for name, tc := range map[string]struct {
		mode   policy.EgressMode
		target Target
		// entry is the one that decides, and fix and privateFix are what is suggested.
		allowed                bool
		entry, fix, privateFix string
	}{
		"a name":               {allowlist, target("site.test", "203.0.113.1", 443), true, "site.test:443", "", ""},
		"a preset":             {allowlist, target("index.test", "", 443), true, "index.test:443", "", ""},
		"a wildcard":           {allowlist, target("a.b.wild.test", "203.0.113.1", 22), true, "*.wild.test", "", ""},
		"a wildcard's domain":  {allowlist, target("wild.test", "", 22), false, "", "wild.test:22", ""},
		"a similar domain":     {allowlist, target("notwild.test", "", 22), false, "", "notwild.test:22", ""},
		"another port":         {allowlist, target("site.test", "203.0.113.1", 80), false, "", "site.test:80", ""},
		"no name":              {allowlist, target("", "203.0.113.1", 443), false, "", "203.0.113.1:443", ""},
		"a range":              {allowlist, target("", "10.0.5.1", 5432), true, "10.0.5.0/24:5432", "", ""},
		"rebinding":            {allowlist, target("site.test", "10.9.0.1", 443), false, "", "", "site.test:443"},
		"a private name":       {allowlist, target("db", "10.9.0.1", 5432), true, "db:5432", "", ""},
		"one under public":     {public, target("db", "10.9.0.1", 5432), true, "db:5432", "", ""},
		"one at the host":      {allowlist, target("db", "10.0.0.1", 5432), false, "", "", ""},
		"one at metadata":      {allowlist, target("db", "fd00:ec2::254", 5432), false, "", "", ""},
		"metadata itself":      {allowlist, target("", "169.254.169.254", 80), false, "", "", ""},
		"a private range":      {allowlist, target("", "10.0.0.2", 7), true, "10.0.0.0/24:7", "", ""},
		"the host in it":       {allowlist, target("", "10.0.0.1", 7), false, "", "10.0.0.1:7", ""},
		"a denied name":        {allowlist, target("bad.wild.test", "203.0.113.1", 443), false, "bad.wild.test", "", ""},
		"a denied port":        {allowlist, target("ssh.wild.test", "", 22), false, "ssh.wild.test:22", "", ""},
		"a denied address":     {allowlist, target("site.test", "203.0.113.66", 443), false, "203.0.113.66/32", "", ""},
		"one in a range":       {allowlist, target("", "10.0.5.66", 5432), false, "10.0.5.66/32", "", ""},
		"one through NAT64":    {public, target("", "64:ff9b::203.0.113.66", 443), false, "203.0.113.66/32", "", ""},
		"one in audit mode":    {open, target("", "203.0.113.66", 443), false, "203.0.113.66/32", "", ""},
		"a public address":     {public, target("", "203.0.113.1", 22), true, "", "", ""},
		"a listed one in none": {none, target("", "10.0.5.1", 5432), false, "", "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			verdict := judge.Connect(tc.mode, tc.target)
			assert.Equal(t, tc.allowed, verdict.Allowed)
			assert.NotEmpty(t, verdict.Reason)
			if tc.entry != "" || verdict.Entry.Source != "" {
				assert.Equal(t, tc.entry, verdict.Entry.String())
			}
			assert.Equal(t, listOf(tc.fix), verdict.Allow)
			assert.Equal(t, listOf(tc.privateFix), verdict.AllowPrivate)
		})
	}
}

func listOf(entry string) []string {
	if entry == "" {
		return nil
	}
	return []string{entry}
}

func TestLookup(t *testing.T) {
	judge := NewJudge(testRules(t), testScope)
	for _, name := range []string{"site.test", "db", "index.test", "a.wild.test", "ssh.wild.test"} {
		assert.True(t, judge.Lookup(allowlist, name).Allowed, name)
	}
	for _, name := range []string{"bad.wild.test", "a.site.test", "site.test.other.test", `a\.wild.test`, ""} {
		assert.False(t, judge.Lookup(allowlist, name).Allowed, name)
	}
	assert.Equal(t, []string{"other.test:443"}, judge.Lookup(allowlist, "other.test").Allow)
	assert.True(t, judge.Lookup(public, "other.test").Allowed)
	assert.True(t, judge.Lookup(public, "bad.wild.test").Denied())
}

func TestTheLatestChangeWinsButNeverOverDeny(t *testing.T) {
	now := time.Now()
	rules := testRules(t)
	change := func(entry string, c Change) {
		c.Destination = entries(t, entry)[0]
		var err error
		rules, err = rules.With(c)
		require.NoError(t, err)
	}
	passes := func(at time.Time, name string) bool {
		return NewJudge(rules.At(at), testScope).Connect(allowlist, target(name, "203.0.113.1", 443)).Allowed
	}

	change("*.wild.test", Change{Revoked: true})
	change("a.wild.test:443", Change{})
	change("b.wild.test:443", Change{Expires: now.Add(time.Hour)})
	change("bad.wild.test", Change{})
	assert.True(t, passes(now, "a.wild.test"))
	assert.True(t, passes(now, "b.wild.test"))
	assert.False(t, passes(now.Add(time.Hour), "b.wild.test"), "the revocation holds again")
	assert.False(t, passes(now, "c.wild.test"))
	assert.False(t, passes(now, "bad.wild.test"))
	assert.Equal(t, now.Add(time.Hour), rules.NextExpiry())

	change("203.0.113.0/24", Change{Revoked: true})
	change("a.wild.test:443", Change{})
	assert.False(t, passes(now, "a.wild.test"), "a name does not lift the revocation of an address")

	change("*.wild.test", Change{Revoked: true})
	assert.Len(t, rules.Changes, 2, "a revocation replaces the changes within it")
}

func TestChangesAreBounded(t *testing.T) {
	rules := Rules{Changes: make([]Change, MaxChanges)}
	_, err := rules.With(Change{Destination: entries(t, "site.test")[0]})
	assert.ErrorContains(t, err, "bulkhead policy reload")
}
