// Package bpfwatch sees a container's execs, connections and writes with eBPF programs, on the
// kernel's security hooks or else on tracepoints. The workload never waits in a way that a signal could interrupt, so
// every call has the result that it would have unwatched.
//
// The kernel attaches at most 38 programs to one hook, so all the shims of a host share one set.
// Each holds descriptors of it, and the kernel detaches it when the last is closed. Nothing is pinned.
package bpfwatch

import (
	"bytes"
	"crypto/sha256"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/syscallarg"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
)

//go:embed bpf/programs.o
var object []byte

// Programs is a reference to the attached programs and their maps.
type Programs struct {
	containers, rings *ebpf.Map
	links             []link.Link
	lsm               bool
}

// OnLSM reports whether the programs run as the bpf LSM. Otherwise they are on tracepoints,
// and see neither io_uring nor the system calls of another architecture.
func (p *Programs) OnLSM() bool { return p.lsm }

// published is how one process tells the others of the set that it has loaded.
// The kernel hands out these IDs in a cycle of 2^31, so a stale one names nothing.
type published struct {
	Containers ebpf.MapID `json:"containers"`
	Rings      ebpf.MapID `json:"rings"`
	Links      []link.ID  `json:"links"`
	LSM        bool       `json:"lsm"`
}

// Open joins the set that is published in dir, or else loads and publishes one. Two processes that
// race each end up with their own, which is harmless: a container is known to only one of them.
func Open(dir string) (*Programs, error) {
	// Another release may have other programs, and /run may outlive a boot.
	bootID, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	version := sha256.New()
	version.Write(object)
	version.Write(bootID)
	file := filepath.Join(dir, fmt.Sprintf("%x", version.Sum(nil)[:8]))
	if p, err := join(file); err == nil {
		return p, nil
	}

	// The kernel's types take several MiB, which a resident should not keep.
	defer debug.FreeOSMemory()
	types := btf.NewCache()
	p, err := load(types, true)
	if err != nil {
		p, err = load(types, false)
	}
	if err != nil {
		return nil, err
	}
	// If this fails, the next shim loads its own.
	_ = p.publish(file)
	return p, nil
}

func join(file string) (_ *Programs, err error) {
	// A symlink is written and read whole, in one call.
	text, err := os.Readlink(file)
	if err != nil {
		return nil, err
	}
	var ids published
	if err := json.Unmarshal([]byte(text), &ids); err != nil {
		return nil, err
	}
	p := &Programs{lsm: ids.LSM}
	defer func() {
		if err != nil {
			p.Close()
		}
	}()
	for _, id := range ids.Links {
		attached, err := link.NewFromID(id)
		if err != nil {
			return nil, err
		}
		p.links = append(p.links, attached)
	}
	p.containers, err = ebpf.NewMapFromID(ids.Containers)
	if err != nil {
		return nil, err
	}
	p.rings, err = ebpf.NewMapFromID(ids.Rings)
	if err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Programs) publish(file string) error {
	containers, err := p.containers.Info()
	if err != nil {
		return err
	}
	rings, err := p.rings.Info()
	if err != nil {
		return err
	}
	ids := published{LSM: p.lsm}
	ids.Containers, _ = containers.ID()
	ids.Rings, _ = rings.ID()
	for _, attached := range p.links {
		info, err := attached.Info()
		if err != nil {
			return err
		}
		ids.Links = append(ids.Links, info.ID)
	}
	text, err := json.Marshal(ids)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(file), 0o711); err != nil {
		return err
	}
	_ = os.Remove(file)
	return os.Symlink(string(text), file)
}

var errLSMOff = errors.New("the bpf LSM is off")

func load(types *btf.Cache, lsm bool) (_ *Programs, err error) {
	// This saves the attempt where securityfs is mounted. checkHooksRun has the last word.
	modules, err := os.ReadFile("/sys/kernel/security/lsm")
	if lsm && err == nil && !bytes.Contains(modules, []byte("bpf")) {
		return nil, errLSMOff
	}
	spec, err := specFor(types, lsm)
	if err != nil {
		return nil, err
	}
	options := ebpf.CollectionOptions{Cache: types, Programs: ebpf.ProgramOptions{LogDisabled: true}}
	loaded, err := ebpf.NewCollectionWithOptions(spec, options)
	if err != nil {
		return nil, err
	}
	defer loaded.Close()

	p := &Programs{containers: loaded.DetachMap("containers"), rings: loaded.DetachMap("rings"), lsm: lsm}
	defer func() {
		if err != nil {
			p.Close()
		}
	}()
	for name, program := range loaded.Programs {
		attached, err := attach(program, spec.Programs[name].AttachTo)
		if err != nil {
			return nil, fmt.Errorf("attach %s: %w", name, err)
		}
		p.links = append(p.links, attached)
	}
	if !lsm {
		return p, nil
	}
	if err := checkHooksRun(loaded.Variables["hooks_run"]); err != nil {
		return nil, err
	}
	return p, nil
}

// specFor fits the programs to this kernel.
func specFor(types *btf.Cache, lsm bool) (*ebpf.CollectionSpec, error) {
	kernel, err := types.Kernel()
	if err != nil {
		return nil, err
	}
	spec, err := ebpf.LoadCollectionSpecFromReader(bytes.NewReader(object))
	if err != nil {
		return nil, err
	}
	for name, program := range spec.Programs {
		onTracepoint := program.Type == ebpf.RawTracepoint
		if onTracepoint == lsm {
			delete(spec.Programs, name)
		}
		var function *btf.Func
		if program.AttachTo == "do_filp_open" && kernel.TypeByName(program.AttachTo, &function) != nil {
			program.AttachTo = "do_file_open"
		}
	}
	return spec, errors.Join(spec.Variables["cgroup_v1"].Set(!cgroup.Unified()), spec.Variables["numbers"].Set(numbers))
}

// numbers are in the order of the struct in bpf/tracepoints.h.
var numbers = [...]int32{
	syscallarg.SysOpen, syscallarg.SysCreat, unix.SYS_OPENAT, unix.SYS_OPENAT2, unix.SYS_OPEN_BY_HANDLE_AT, unix.SYS_TRUNCATE,
	unix.SYS_EXECVE, unix.SYS_EXECVEAT,
	unix.SYS_CONNECT, unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_SENDMMSG,
}

func attach(program *ebpf.Program, target string) (link.Link, error) {
	switch program.Type() {
	case ebpf.LSM:
		return link.AttachLSM(link.LSMOptions{Program: program})
	case ebpf.RawTracepoint:
		return link.AttachRawTracepoint(link.RawTracepointOptions{Name: target, Program: program})
	}
	return link.AttachTracing(link.TracingOptions{Program: program})
}

// checkHooksRun opens a file, and sees whether the file_open program ran.
func checkHooksRun(hooksRun *ebpf.Variable) error {
	root, err := os.Open("/")
	if err != nil {
		return err
	}
	_ = root.Close()
	var ran bool
	if err := hooksRun.Get(&ran); err != nil {
		return err
	}
	if !ran {
		return errLSMOff
	}
	return nil
}

// Close drops this reference to the programs.
func (p *Programs) Close() {
	for _, attached := range p.links {
		_ = attached.Close()
	}
	_ = p.containers.Close()
	_ = p.rings.Close()
}
