package task

import (
	"cmp"
	"fmt"
	"math"

	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/opencontainers/cgroups"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// noMemoryLimit is how cgroup v2 reports "max". Clients take it for no limit on v1 too.
const noMemoryLimit = math.MaxUint64

// emptyMetrics returns the metrics of a container that uses nothing, for the host's cgroup version.
func emptyMetrics() proto.Message {
	if cgroups.IsCgroup2UnifiedMode() {
		return &v2.Metrics{}
	}
	return &v1.Metrics{}
}

// completeMetrics adds what a backend left out of its metrics.
//
// containerd's Prometheus collector, Docker, nerdctl and ctr dereference nested messages without checking them, so a
// missing one crashes the reader. CRI subtracts the working set from the memory limit, so a limit of zero wraps around.
// It also fails ListContainerStats for the whole node if one container's metrics have a type that it does not know.
func completeMetrics(metrics proto.Message) error {
	switch m := metrics.(type) {
	case *v1.Metrics:
		addMissingMessages(m.ProtoReflect())
		m.Memory.Usage.Limit = cmp.Or(m.Memory.Usage.Limit, noMemoryLimit)
	case *v2.Metrics:
		addMissingMessages(m.ProtoReflect())
		m.Memory.UsageLimit = cmp.Or(m.Memory.UsageLimit, noMemoryLimit)
	default:
		return fmt.Errorf("the backend's statistics are a %T, not cgroup metrics", metrics)
	}
	return nil
}

// addMissingMessages sets every absent nested message to an empty one, at every depth.
func addMissingMessages(message protoreflect.Message) {
	fields := message.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		if field.Message() == nil || field.Cardinality() == protoreflect.Repeated {
			continue
		}
		// A kernel may have no pressure stall information. Readers expect that, and zeros would claim no pressure.
		if field.Message().Name() == "PSIStats" && !message.Has(field) {
			continue
		}
		addMissingMessages(message.Mutable(field).Message())
	}
}
