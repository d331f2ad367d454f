package main

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/egress"
	"github.com/bulkhead-runtime/bulkhead/backends/external"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker"
	"github.com/bulkhead-runtime/bulkhead/backends/gvisor"
	"github.com/bulkhead-runtime/bulkhead/backends/runc"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

func Example() {
	if err := printDecisions(); err != nil {
		fmt.Println(err)
	}
	// Output:
	// agent: profile agents, on gvisor (sandbox), egress allowlist
	// agent may reach [example.test:443] with 256 MiB
	// build: profile trusted, on runc (container), egress open
	// escape: refused by mount.protected
	// a privileged exec is admitted: false
	// a bad policy has a problem on line 2
}

func TestConstantsKeepTheirValues(t *testing.T) {
	for _, c := range slices.Concat(backendsConstants, egressConstants, policyConstants) {
		assert.Equal(t, c.released, c.now)
	}
}

func TestBuiltInBackendsKeepTheirNamesAndOptionalInterfaces(t *testing.T) {
	assert.Equal(t, policy.Runc, runc.New().Name())
	assert.Equal(t, policy.GVisor, gvisor.New().Name())
	assert.Equal(t, policy.Firecracker, firecracker.New().Name())
	assert.Equal(t, policy.Wasm, wasm.New().Name())
	assert.Equal(t, backends.External, external.New().Name())

	assert.Implements(t, (*backends.Reprober)(nil), firecracker.New())
	assert.Implements(t, (*backends.Sweeper)(nil), firecracker.New())
	assert.Implements(t, (*backends.Sweeper)(nil), wasm.New())
}

// A Host that is written for the first release fills in only the fields that its BackendStatus had.
func TestAHostWithOnlyTheReleasedFieldsStillAdmits(t *testing.T) {
	locate := func(path string) policy.Location {
		return policy.Location{Path: path, Origin: path, Device: "8:1", Inner: path}
	}
	host := &policy.Host{
		Source: func(int) (policy.Source, error) {
			return policy.Source{Location: locate("/srv/rootfs"), Type: os.ModeDir}, nil
		},
		Entry:       func(int, string) (policy.Entry, error) { return policy.Entry{Mode: os.ModeDir}, nil },
		Interpreter: func(int, string) string { return "" },
		Module:      func(int, string) bool { return false },
		Locate:      locate,
		Backend: func(policy.Backend) policy.BackendStatus {
			return policy.BackendStatus{Version: "1.5.3", Egress: egress.Modes(), Events: backends.AllEvents()}
		},
	}
	parsed, err := policy.Parse([]byte(policyText))
	require.NoError(t, err)
	for namespace, backend := range map[string]string{"default": policy.GVisor, "ci": policy.Runc} {
		decision := parsed.Admit(&policy.Request{Namespace: namespace, ID: "c", Spec: newSpec(), Host: host})
		require.True(t, decision.Admitted(), decision.Violations)
		assert.Equal(t, backend, decision.Backend.Name)
	}
}

func TestResolvConfIsParsedAndPointedAtTheGateway(t *testing.T) {
	const text = "nameserver 192.0.2.53\nsearch example.test\n"
	conf := egress.ParseResolvConf(text)
	assert.Equal(t, []netip.Addr{netip.MustParseAddr("192.0.2.53")}, conf.Servers)
	assert.Len(t, conf.Search, 1)
	assert.Contains(t, egress.PointAtGateway(text), "nameserver "+egress.Address4.String())
}

func TestIdentityKnowsALiveProcess(t *testing.T) {
	self := backends.Identify(os.Getpid())
	assert.True(t, self.Alive())
	self.Started++
	assert.False(t, self.Alive(), "a process that started at another time is another process")
}

func TestTheCommandLineRunsWithAnOutsideBackend(t *testing.T) {
	savedArgs := os.Args
	defer func() { os.Args = savedArgs }()
	for text, wantStatus := range map[string]int{policyText: 0, "version =": 2} {
		path := filepath.Join(t.TempDir(), "policy.toml")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		os.Args = []string{"compat", "policy", "validate", path}
		assert.Equal(t, wantStatus, runCLI())
	}
}
