// Package bpfwatch reports a container's execs, connections and writes with eBPF programs. They run on LSM hooks where
// the kernel has the bpf LSM, and otherwise on raw tracepoints. The workload never blocks in a way that a signal could
// interrupt, so every system call has the result that it would have without monitoring.
//
// The kernel attaches at most 38 programs to one hook, so all the shims of a host share one set. Each shim holds
// descriptors of the set, and the kernel detaches it when the last one is closed. Nothing is pinned in bpffs.
package bpfwatch

import (
	"runtime/debug"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
)

// Programs is a reference to the attached programs and their maps.
type Programs struct {
	containers, rings *ebpf.Map
	links             []link.Link
	lsm               bool
}

// Open joins the set of programs that is published in dir, or else loads and publishes one.
//
// Two processes that race each end up with their own set. That is harmless, because a container is registered with only
// one.
func Open(dir string) (*Programs, error) {
	file := publishedFile(dir)
	p, err := join(file)
	if err == nil {
		return p, nil
	}

	// The kernel's BTF takes several MiB, which a resident should not keep.
	defer debug.FreeOSMemory()
	types := btf.NewCache()
	p, err = loadOnLSM(types)
	if err != nil {
		p, err = loadOnTracepoints(types)
	}
	if err != nil {
		return nil, err
	}

	// If this fails, the next shim loads its own set.
	_ = p.publish(file)
	return p, nil
}

// OnLSM reports whether the programs run on LSM hooks. Otherwise they are on tracepoints, and see neither io_uring nor
// the system calls of another architecture.
func (p *Programs) OnLSM() bool { return p.lsm }

// Close drops this reference to the programs.
func (p *Programs) Close() {
	for _, attached := range p.links {
		_ = attached.Close()
	}
	_ = p.containers.Close()
	_ = p.rings.Close()
}
