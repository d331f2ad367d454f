package policy_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

var (
	backendNames = []string{"runc", "gvisor", "firecracker"}
	egressNames  = []string{"open", "public", "allowlist", "none"}
	traitNames   = []string{"generated-code", "untrusted-content", "tool-authority", "multi-agent", "broad-credentials",
		"regulated-data", "multi-tenant"}
)

type random struct{ *rand.Rand }

func (d random) one(of ...string) string { return of[d.IntN(len(of))] }

// some returns from least to most of the values, in any order.
func (d random) some(least, most int, of []string) []string {
	shuffled := slices.Clone(of)
	d.Shuffle(len(of), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
	return shuffled[:least+d.IntN(most-least+1)]
}

func list(values []string) string {
	return strings.ReplaceAll(fmt.Sprintf("%q", values), " ", ",")
}

func TestNoAnnotationWeakensADecision(t *testing.T) {
	d := random{rand.New(rand.NewPCG(1, 2))}
	files, err := os.ReadDir("testdata/specs")
	require.NoError(t, err)
	var requests []*policy.Request
	for _, f := range files {
		r := request(t, f.Name())
		maps.DeleteFunc(r.Spec.Annotations, func(key, _ string) bool { return strings.HasPrefix(key, "io.bulkhead.") })
		requests = append(requests, r)
	}
	admitted := 0
	for range 5000 {
		backends, traits := d.some(1, 3, backendNames), d.some(0, 1, traitNames)
		profile := fmt.Sprintf("backends = %s\ntraits = %s\nmode = %q\nnetwork.egress = %q\nnetwork.allow = %s\nwaive = %s",
			list(backends), list(traits), d.one("enforce", "enforce", "audit"), d.one(egressNames...),
			list(d.some(0, 1, []string{"a.test"})),
			list(d.some(0, 1, []string{"namespace.host-network", "capability.dangerous", "annotation.backend"})))
		p := withProfile(t, profile)
		plain := requests[d.IntN(len(requests))]

		spec := *plain.Spec
		spec.Annotations = maps.Clone(spec.Annotations)
		annotated := *plain
		annotated.Spec = &spec
		choices := map[string]string{
			policy.AnnotationBackend:  d.one(append([]string{"wasm", "", "kata"}, backendNames...)...),
			policy.AnnotationTraits:   strings.Join(d.some(0, 2, append([]string{"-generated-code"}, traitNames...)), ","),
			policy.AnnotationEgress:   d.one(egressNames...),
			"io.bulkhead.waive":       "capability.dangerous",
			"dev.gvisor.flag.network": "host",
		}
		for _, key := range d.some(1, 2, slices.Sorted(maps.Keys(choices))) {
			spec.Annotations[key] = choices[key]
		}

		before, after := p.Admit(plain), p.Admit(&annotated)
		inputs := fmt.Sprint(profile, "\n", spec.Annotations)
		// Naming a backend is how a workload gets one that can serve it.
		lasting := slices.DeleteFunc(checksOf(before.Violations), func(id string) bool { return id == "backend.none" })
		require.Subset(t, checksOf(after.Violations), lasting, inputs)
		require.Subset(t, after.Traits, before.Traits, inputs)
		require.GreaterOrEqual(t, after.Egress, before.Egress, inputs)
		if !after.Admitted() {
			continue
		}
		admitted++
		require.Contains(t, backends, after.Backend.Name, inputs)
		require.NotContains(t, after.Spec.Annotations, "dev.gvisor.flag.network", inputs)
		if first, _ := p.Backend(backends[0]); after.Backend.Isolation < first.Isolation {
			require.Equal(t, after.Backend.Name, spec.Annotations[policy.AnnotationBackend], inputs)
		}
		for _, trait := range after.Traits {
			require.NotEqual(t, policy.Runc, after.Backend.Name, inputs)
			if slices.Contains(traitNames[4:], trait) {
				require.Equal(t, policy.Firecracker, after.Backend.Name, inputs)
			}
			if trait == "generated-code" {
				require.True(t, after.Spec.Process.NoNewPrivileges, inputs)
				require.NotContains(t, after.Spec.Process.Capabilities.Bounding, "CAP_NET_RAW", inputs)
			}
		}
	}
	require.Greater(t, admitted, 500, "the property must be tried on admissions too")
}
