package policy_test

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// numbered repeats a text, with each number up to count in place of its #.
func numbered(count int, text string) string {
	var all strings.Builder
	for i := range count {
		all.WriteString(strings.ReplaceAll(text, "#", fmt.Sprint(i)))
	}
	return all.String()
}

// eachList calls try with each list in v made too long, one at a time.
func eachList(at string, v reflect.Value, try func(at string)) {
	const tooMany = 1<<18 + 1
	defer v.SetZero()
	switch v.Kind() {
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		eachList(at, v.Elem(), try)
	case reflect.Struct:
		for field, value := range v.Fields() {
			eachList(at+"."+field.Name, value, try)
		}
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), tooMany, tooMany))
		try(at)
		v.SetLen(1)
		eachList(at, v.Index(0), try)
	case reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		for i := range 4097 {
			v.SetMapIndex(reflect.ValueOf(fmt.Sprint(i)), reflect.Zero(v.Type().Elem()))
		}
		try(at)
	}
}

func TestEveryListOfARequestIsBounded(t *testing.T) {
	p := policy.Default()
	running := admit(t, p, "ctr-plain")
	tried := 0
	bounded := func(at string, v policy.Verdict) {
		tried++
		assert.Regexp(t, `^bulkhead: refused \[spec.limit\]: \S+ has \d+ entries and the limit is \d+; [^|]+$`, v.Refusal(), at)
	}
	var spec specs.Spec
	eachList("spec", reflect.ValueOf(&spec).Elem(), func(at string) {
		whole := spec
		whole.Root = &specs.Root{Path: "rootfs"}
		if whole.Linux == nil {
			whole.Linux = &specs.Linux{}
		}
		bounded(at, p.Admit(&policy.Request{Spec: &whole}).Verdict)
	})
	var exec specs.Process
	eachList("exec", reflect.ValueOf(&exec).Elem(), func(at string) {
		_, verdict := running.AdmitExec(&policy.ExecRequest{Process: &exec})
		bounded(at, verdict)
	})
	var update specs.LinuxResources
	eachList("update", reflect.ValueOf(&update).Elem(), func(at string) {
		_, verdict := running.AdmitUpdate(&update)
		bounded(at, verdict)
	})
	assert.Greater(t, tried, 80)
}

func TestASpecIsAdmittedUpToEachBound(t *testing.T) {
	p := withProfile(t, "hooks.allow = ['/opt/hook']\n[[rules]]\nmatch.annotations.team = '*x'\nprofile = 'sandboxed'")
	for bound, sized := range map[int]func(int) change{
		256: func(n int) change {
			return func(r *policy.Request) {
				hooks := slices.Repeat([]specs.Hook{{Path: "/opt/hook"}}, n)
				r.Spec.Hooks = &specs.Hooks{Poststart: hooks[:100], Poststop: hooks[100:]}
			}
		},
		512:  func(n int) change { return annotate(strings.Repeat("k", n), strings.Repeat("v", 1<<20)) },
		4096: func(n int) change { return annotate("team", strings.Repeat("v", n)) },
		1 << 18: func(n int) change {
			return process(func(p *specs.Process) { p.Env = slices.Repeat([]string{"A=b"}, n) })
		},
		1 << 14: func(n int) change {
			rules := slices.Repeat([]specs.LinuxSyscall{seccompRule(specs.ActAllow, strings.Repeat("read ", 1024))}, n/1024)
			return withSeccomp(specs.ActErrno, append(rules, make([]specs.LinuxSyscall, n%1024)...)...)
		},
	} {
		within, past := request(t, "ctr-plain"), request(t, "ctr-plain")
		sized(bound)(within)
		sized(bound + 1)(past)
		assert.Empty(t, p.Admit(within).Violations, bound)
		assert.Regexp(t, fmt.Sprintf(`\[spec.limit\].* the limit is %d;`, bound), p.Admit(past).Refusal())
	}
}

func TestAFloodOfViolationsIsTruncatedAndHidesNoCheck(t *testing.T) {
	r := request(t, "ctr-plain")
	for range 2000 {
		bind("/etc/" + strings.Repeat("x", 4000))(r)
	}
	hook("poststop", specs.Hook{Path: "/bin/sh"})(r)
	refused := policy.Default().Admit(r).Violations
	waived := withProfile(t, "mode = 'audit'").Admit(r).Waived
	for _, found := range [][]policy.Violation{refused, waived} {
		require.Len(t, found, 102)
		assert.Contains(t, found[100].Message, "(and 1899 more of this check)")
		assert.Equal(t, "hook.program", found[101].Check)
		assert.Less(t, len(marshal(t, found)), 128<<10)
	}
}

func TestAPolicyPastABoundIsRefused(t *testing.T) {
	const redact = "[profiles.sandboxed]\nmonitor.redact = "
	for _, c := range []struct{ text, want string }{
		{numbered(10_000, "[profiles.p#]\n") + numbered(10_000, "[[rules]]\nmatch.namespace = 'n#'\nprofile = 'q#'\n"),
			"there is no profile q0; define it"},
		{redact + "'" + strings.Repeat("a?", 500_000) + "'", "has a value of 1000000 bytes and the limit is 16384"},
		{redact + "[" + numbered(60_000, "'a{1000}#',") + "]", "past the limit of 250000 steps"},
		{redact + "[" + numbered(100_000, "'#',") + "]", "past the limit of 250000 steps"},
		{redact + "[" + numbered(10, `'^\pL{900}#',`) + "]", "past the limit of 250000 steps"},
		{redact + "'" + strings.Repeat(`\pL|`, 4000) + "'", "past the limit of 250000 steps"},
		{"[[rules]]\nmatch.annotations" + strings.Repeat(".a", 100_000) + " = 'x'", "keys nest more than 64 deep"},
		{"[[rules]]\nprofile = 'sandboxed'\nmatch.annotations." + strings.Repeat("a", 513) + " = 'x'",
			"longer than the limit of 512 bytes"},
		{numbered(253, "backends.b# = { shim = 'x', isolation = 'vm' }\n"), "more than 256 backends"},
		{"profiles.a.annotations.allow = [" + numbered(4097, "'#',") + "]", "has 4097 entries and the limit is 4096"},
		{"profiles.a.monitor.rules = [{ event = 'exec', action = 'log', args = [" + numbered(10_001, "'#',") + "] }]",
			"the limit is 10000"},
	} {
		_, err := policy.Parse([]byte("version = 1\n" + c.text))
		require.ErrorContains(t, err, c.want)
		assert.Less(t, len(err.Error()), 2048, c.want)
	}
}

func TestALargePolicyStillLoads(t *testing.T) {
	tokens := "monitor.redact = [" + numbered(2000, "'ghp#_[A-Za-z0-9]{36}',") + "]\n"
	p := withProfile(t, tokens+"network.egress = 'allowlist'\nnetwork.allow = ["+numbered(10_000, "'h#.test',")+"]\n"+
		"[profiles.p0]\n"+tokens+numbered(9000, "[profiles.t#]\n[[rules]]\nmatch.namespace = 'n#'\nprofile = 't#'\n"))
	assert.Equal(t, "t8999", admit(t, p, "ctr-plain", func(r *policy.Request) { r.Namespace = "n8999" }).Profile)
	warnings := p.Warnings()
	require.Len(t, warnings, 2)
	assert.Contains(t, warnings[1].Message, "and the rules below it were not compared")
}
