package gvisor

import (
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func TestNoMountHidesOneThatMustShow(t *testing.T) {
	bind := func(destination string) specs.Mount { return specs.Mount{Type: "bind", Destination: destination} }
	shm := func(source string) specs.Mount {
		return specs.Mount{Type: "tmpfs", Source: source, Destination: "/dev/shm"}
	}

	got := orderMounts(
		[]specs.Mount{shm("default"), bind("/etc/hosts"), bind("/work"), bind("/work/a/b/c"), shm("pod")},
		[]policy.ExtraMount{
			{Mount: bind("/work/a/b"), After: 2}, {Mount: bind("/work/a"), After: 2}, {Mount: bind("/etc"), After: policy.RootFS},
		})
	assert.Equal(t, []specs.Mount{
		bind("/etc"), bind("/etc/hosts"), bind("/work"), bind("/work/a"), bind("/work/a/b"), bind("/work/a/b/c"), shm("pod"),
	}, got)
}
