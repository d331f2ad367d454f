package task

import (
	"reflect"
	"testing"

	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
)

// nilMessages returns the paths of the nil pointers in a message.
func nilMessages(path string, message reflect.Value) (paths []string) {
	if message.IsNil() {
		return []string{path}
	}
	for field, value := range message.Elem().Fields() {
		if field.IsExported() && value.Kind() == reflect.Pointer {
			paths = append(paths, nilMessages(path+"."+field.Name, value)...)
		}
	}
	return paths
}

// asReceived completes metrics, and returns them as a client decodes them.
func asReceived[M proto.Message](t *testing.T, metrics M) M {
	require.NoError(t, completeMetrics(metrics))
	data, err := proto.Marshal(metrics)
	require.NoError(t, err)
	received := metrics.ProtoReflect().New().Interface()
	require.NoError(t, proto.Unmarshal(data, received))
	return received.(M)
}

func TestEmptyMetricsArriveWithEveryMessageButPressure(t *testing.T) {
	first := asReceived(t, &v1.Metrics{})
	assert.Empty(t, nilMessages("", reflect.ValueOf(first)))
	assert.Equal(t, uint64(noMemoryLimit), first.GetMemory().GetUsage().GetLimit())

	second := asReceived(t, &v2.Metrics{})
	assert.ElementsMatch(t, []string{".CPU.PSI", ".Memory.PSI", ".Io.PSI"}, nilMessages("", reflect.ValueOf(second)))
	assert.Equal(t, uint64(noMemoryLimit), second.GetMemory().GetUsageLimit())
}

func TestCompletingMetricsKeepsTheBackendsFigures(t *testing.T) {
	first := asReceived(t, &v1.Metrics{
		CPU:    &v1.CPUStat{Usage: &v1.CPUUsage{Total: 7}},
		Memory: &v1.MemoryStat{Usage: &v1.MemoryEntry{Limit: 8}},
	})
	assert.Empty(t, nilMessages("", reflect.ValueOf(first)))
	assert.EqualValues(t, 7, first.GetCPU().GetUsage().GetTotal())
	assert.EqualValues(t, 8, first.GetMemory().GetUsage().GetLimit())

	second := asReceived(t, &v2.Metrics{CPU: &v2.CPUStat{PSI: &v2.PSIStats{Some: &v2.PSIData{Total: 9}}}})
	assert.EqualValues(t, 9, second.GetCPU().GetPSI().GetSome().GetTotal())
	assert.NotNil(t, second.GetCPU().GetPSI().GetFull())
}

func TestMetricsOfAnUnknownTypeAreAnError(t *testing.T) {
	require.ErrorContains(t, completeMetrics(&emptypb.Empty{}), "not cgroup metrics")
	require.Error(t, completeMetrics(nil))
}
