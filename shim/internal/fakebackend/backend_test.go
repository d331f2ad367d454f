package fakebackend_test

import (
	"path/filepath"
	"testing"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/fakebackend"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
)

func TestABackendIsAddedInOnePackage(t *testing.T) {
	env := sandboxtest.New(t)

	c, err := env.Manager.Admit(t.Context(), env.Request("app"))
	require.NoError(t, err)
	require.NoError(t, c.Create(t.Context(), backends.Stdio{}))

	assert.Equal(t, fakebackend.Name, env.AuditRecords()[0].Backend)
	assert.Equal(t, []string{"/bin/app"}, env.Backend.Container("app").Request.Decision.Spec.Process.Args)
}

func TestTheBundleHoldsTheAdmittedSpec(t *testing.T) {
	env := sandboxtest.New(t, "limits.pids = 5")
	request := env.Request("app")

	_, err := env.Manager.Admit(t.Context(), request)
	require.NoError(t, err)

	spec, err := admission.ReadSpec(filepath.Join(request.GetBundle(), "config.json"))
	require.NoError(t, err)
	assert.EqualValues(t, 5, *spec.Linux.Resources.Pids.Limit)
}

func TestABackendThatDeclaresNothingIsGivenNothing(t *testing.T) {
	env := sandboxtest.New(t)
	env.Backend.Capabilities = policy.Capabilities{}

	_, err := env.Manager.Admit(t.Context(), env.Request("app"))
	require.ErrorIs(t, err, errdefs.ErrPermissionDenied)
	assert.Empty(t, env.Backend.Calls())
}

func TestABackendIsGivenOnlyWhatItDeclares(t *testing.T) {
	hooks := []specs.Hook{{Path: "/bin/true"}}
	rootOnly := []specs.LinuxIDMapping{{ContainerID: 0, HostID: 100000, Size: 65536}}

	for name, c := range map[string]struct {
		ask     func(*specs.Spec)
		declare func(*policy.Capabilities)
	}{
		"a device": {
			ask: func(spec *specs.Spec) {
				spec.Linux.Devices = []specs.LinuxDevice{{Path: "/dev/fuse", Type: "c", Major: 10, Minor: 229}}
			},
			declare: func(c *policy.Capabilities) { c.HostDevices = true },
		},
		"a hook in the runtime's namespaces": {
			ask:     func(spec *specs.Spec) { spec.Hooks = &specs.Hooks{CreateRuntime: hooks} },
			declare: func(c *policy.Capabilities) { c.RuntimeHooks = true },
		},
		"a hook in the container's namespaces": {
			ask:     func(spec *specs.Spec) { spec.Hooks = &specs.Hooks{CreateContainer: hooks} },
			declare: func(c *policy.Capabilities) { c.ContainerHooks = true },
		},
		"a user namespace": {
			ask: func(spec *specs.Spec) {
				spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.UserNamespace})
				spec.Linux.UIDMappings = rootOnly
				spec.Linux.GIDMappings = rootOnly
			},
			declare: func(c *policy.Capabilities) { c.UserNamespaces = true },
		},
	} {
		t.Run(name, func(t *testing.T) {
			// Audit mode waives every check that can be waived, so only the declaration stands in the way.
			env := sandboxtest.New(t, `mode = "audit"`)

			_, err := env.Manager.Admit(t.Context(), env.Request("app", c.ask))
			require.ErrorIs(t, err, errdefs.ErrPermissionDenied)
			assert.Empty(t, env.Backend.Calls())

			c.declare(&env.Backend.Capabilities)
			admitted, err := env.Manager.Admit(t.Context(), env.Request("app", c.ask))
			require.NoError(t, err)
			admitted.Abandon(t.Context())
		})
	}
}
