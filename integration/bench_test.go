package integration

import (
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/require"
)

// samples are what was measured of each runtime.
type samples map[string][]float64

func (s samples) add(name string, value float64) { s[name] = append(s[name], value) }

// time adds the milliseconds that do takes.
func (s samples) time(name string, do func()) {
	began := time.Now()
	do()
	s.add(name, time.Since(began).Seconds()*1000)
}

func (s samples) percentile(name string, p int) float64 {
	sorted := slices.Sorted(slices.Values(s[name]))
	return sorted[(len(sorted)*p+99)/100-1]
}

// show prints one percentile of some runtimes, each beside the first's.
func (s samples) show(title string, p int, names ...string) {
	for _, name := range names {
		fmt.Printf("| %-36s | %-12s | %9.2f | %.2fx |\n", title, name, s.percentile(name, p), s.percentile(name, p)/s.percentile(names[0], p))
	}
}

// on returns the node with another backend, or one of the stockRuntimes.
func (n *node) on(backend string) *node { return new(*n).withProfile(backend, "") }

func benchNode(b *testing.B) *node {
	n := newNode(b, sharedDaemon(b), "default")
	// runsc keeps this for all its sandboxes, and the stock shim never removes it.
	b.Cleanup(func() {
		for _, root := range []string{"/run/peer", "/run/containerd/runsc"} {
			_ = syscall.Unmount(root+"/default/null-netns", syscall.MNT_DETACH)
		}
	})
	return n
}

func program(args ...string) oci.SpecOpts {
	return oci.Compose(oci.WithProcessArgs(args...), seccomp.WithDefaultProfile())
}

// live is NewTask to Delete.
func (b *box) live() {
	// gVisor's own shim often loses the status of a short run, and gives 128.
	if code := b.start(cio.NullIO).finish().code; code != 128 || b.n.backend != "gvisor-shim" {
		require.Zero(b.n, code)
	}
}

// takeTurns times the lives of boxes. Whatever else the machine does falls on all of them alike.
func takeTurns(b *testing.B, boxes map[string]*box) samples {
	for _, box := range boxes {
		box.live() // this fills the caches
	}
	times := samples{}
	for b.Loop() {
		for name, box := range boxes {
			times.time(name, box.live)
			// What a runtime leaves the kernel and its shim to finish is not the next one's to pay for.
			time.Sleep(20 * time.Millisecond)
		}
	}
	return times
}

func BenchmarkLifecycle(b *testing.B) {
	n, boxes := benchNode(b), map[string]*box{}
	for _, name := range []string{"stock", "runc", "stock-runsc", "gvisor", "external"} {
		boxes[name] = n.on(name).define(newID(), "", program("true"))
	}
	const nop = "\x01"
	small := write(b, b.TempDir()+"/small.wasm", "\x00asm\x01\x00\x00\x00"+startsWith(nop))
	for name, module := range map[string]string{"wasm": small, "wasm-go": write(b, b.TempDir()+"/tool.wasm", read(toolsDir+"/tool.wasm"))} {
		boxes[name] = n.on("wasm").define(newID(), "", bind(module, "/module", "ro"), program("/module"))
	}
	times := takeTurns(b, boxes)
	for _, p := range []int{50, 99} {
		title := fmt.Sprintf("NewTask to Delete, p%d, ms", p)
		times.show(title, p, "stock", "runc", "external", "wasm", "wasm-go")
		times.show(title, p, "stock-runsc", "gvisor")
	}
}

func BenchmarkExec(b *testing.B) {
	n, boxes := benchNode(b), map[string]*box{}
	names := []string{"stock", "runc", "gvisor"}
	for _, name := range names {
		boxes[name] = n.on(name).define(newID(), "", program("sleep", "100000")).start(cio.NullIO)
	}
	const megabytes = 256
	times, speeds := samples{}, samples{}
	for i := 0; b.Loop(); i++ {
		for name, box := range boxes {
			times.time(name, func() { require.Zero(b, box.exec("true").code) })
			if i%10 != 0 {
				continue
			}
			flood := n.on(name).define(newID(), "", program("dd", "if=/dev/zero", "bs=1M", fmt.Sprint("count=", megabytes)))
			require.NoError(b, flood.create(cio.NewCreator(cio.WithStreams(nil, io.Discard, io.Discard))))
			began := time.Now()
			require.NoError(b, flood.Start(n.ctx))
			require.Zero(b, flood.wait())
			speeds.add(name, megabytes/time.Since(began).Seconds())
			flood.remove()
		}
	}
	times.show("Exec to Delete, p50, ms", 50, names...)
	times.show("Exec to Delete, p99, ms", 99, names...)
	speeds.show("stdout, MiB/s", 50, names...)
}

func BenchmarkRate(b *testing.B) {
	n, boxes := benchNode(b), map[string][]*box{}
	names := []string{"stock", "runc", "gvisor"}
	for _, name := range names {
		for range 64 {
			boxes[name] = append(boxes[name], n.on(name).define(newID(), "", program("true")))
		}
	}
	rates := map[int]samples{1: {}, 8: {}, 64: {}}
	for b.Loop() {
		for width, rate := range rates {
			for _, name := range names {
				lives, began := max(2*width, 32), time.Now()
				inParallel(lives, width, func(i int) { boxes[name][i%width].live() })
				rate.add(name, float64(lives)/time.Since(began).Seconds())
			}
		}
	}
	for _, width := range []int{1, 8, 64} {
		rates[width].show(fmt.Sprintf("Lives a second, %d at a time", width), 50, names...)
	}
}

// pssSince adds up, in MiB, the processes that are not in before and are not the workloads.
func pssSince(before []string) (total float64) {
	for _, item := range processes() {
		if !slices.Contains(before, item) && !strings.HasSuffix(item, " sleep 100000 ") {
			total += float64(kilobytes(filepath.Join(strings.Fields(item)[1], "smaps_rollup"), "Pss")) / 1024
		}
	}
	return total
}

// BenchmarkScale measures memory and a life's time with 25 idle sandboxes, and then with 250.
func BenchmarkScale(b *testing.B) {
	n := benchNode(b)
	names := []string{"stock", "runc", "gvisor"}
	memory, times := map[int]samples{25: {}, 250: {}}, map[int]samples{25: {}, 250: {}}
	for b.Loop() {
		for _, name := range names {
			before, on := processes(), n.on(name)
			var idle []*box
			for _, size := range []int{25, 250} {
				for len(idle) < size {
					idle = append(idle, on.define(newID(), "", program("sleep", "100000")).start(cio.NullIO))
				}
				time.Sleep(5 * time.Second)
				memory[size].add(name, pssSince(before)/float64(size))
				short := on.define(newID(), "", program("true"))
				for range 40 {
					times[size].time(name, short.live)
				}
			}
			inParallel(len(idle), 8, func(i int) { idle[i].remove() })
		}
	}
	for _, size := range []int{25, 250} {
		memory[size].show(fmt.Sprintf("PSS of each of %d idle, MiB", size), 50, names...)
		times[size].show(fmt.Sprintf("A life beside %d idle, p50, ms", size), 50, names...)
	}
}
