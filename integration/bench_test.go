package integration

import (
	"slices"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/require"
)

// BenchmarkLifecycle times NewTask to Delete of true. The runtimes take turns,
// so that whatever else the machine does falls on all of them alike.
func BenchmarkLifecycle(b *testing.B) {
	n := newNode(b, sharedDaemon(b), "default")
	opts := []oci.SpecOpts{oci.WithProcessArgs("true"), seccomp.WithDefaultProfile()}
	id := newID()
	stock, err := n.client.NewContainer(n.ctx, id, containerd.WithRuntime("io.containerd.runc.v2", nil), containerd.WithNewSnapshot(id, n.image),
		containerd.WithNewSpec(oci.WithImageConfig(n.image), oci.WithCgroup(cgroupRoot+"/"+id), oci.Compose(opts...)))
	require.NoError(b, err)
	boxes := map[string]*box{"stock": {proc: proc{n: n}, container: stock}}
	defer boxes["stock"].remove()
	for _, backend := range []string{"runc", "gvisor"} {
		boxes[backend] = n.withProfile(backend, "").define(newID(), "", opts...)
	}
	times := map[string][]time.Duration{}
	for b.Loop() {
		for name, box := range boxes {
			began := time.Now()
			require.Zero(b, box.start(cio.NullIO).finish().code)
			times[name] = append(times[name], time.Since(began))
		}
	}
	b.ReportMetric(0, "ns/op")
	for name, taken := range times {
		slices.Sort(taken)
		b.ReportMetric(taken[len(taken)/2].Seconds()*1000, name+"-p50-ms")
	}
}
