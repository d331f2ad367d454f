package firecracker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/containerd/ttrpc"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
)

// firstUID starts the range of user IDs that machines run as. Each adds its PID, so no two share one.
const firstUID = 0x7b000000

// machine is one Firecracker process, and its guest once that has booted.
type machine struct {
	*child.Process
	plan
	install *installation
	console console
	// shelf is empty for a machine that neither uses a snapshot nor makes one.
	shelf   string
	lastKey atomic.Uint64

	// These are set by boot.
	agent *ttrpc.Client
	// patience is how long the guest may stay silent before it is taken for dead.
	patience time.Duration
	// killPatience is how long it gets to carry out a SIGKILL.
	killPatience time.Duration
	// origin is the snapshot that it was restored from, if any.
	origin snapshot
	// restoring is set from the loading of origin until the agent has answered a call.
	restoring bool
	// taps are the host's ends of the guest's interfaces.
	taps []string
}

// record is what a machine's folder keeps, for a clean-up after a crash.
type record struct {
	VMM proc.Identity `json:"vmm"`
	// NetNS is a namespace that outlives the machine, and Tapped its interfaces that lead to taps.
	NetNS  string   `json:"netns,omitempty"`
	Tapped []string `json:"tapped,omitempty"`
}

func recordFile(dir string) string { return filepath.Join(dir, "machine.json") }

func (m *machine) save(tapped []string) error {
	data, err := json.Marshal(record{VMM: proc.Identify(m.Pid()), NetNS: m.netns, Tapped: tapped})
	if err != nil {
		return err
	}
	return os.WriteFile(recordFile(m.dir), data, 0o600)
}

// root is the chroot that the jailer makes.
func (m *machine) root() string {
	return filepath.Join(m.dir, filepath.Base(m.install.firecracker), wire.JailID, "root")
}

func (m *machine) uid() int { return firstUID + m.Pid() }

func (m *machine) newKey() wire.Key { return wire.Key(m.lastKey.Add(1)) }

// startMachine starts Firecracker in its jail, where it waits to be configured.
func startMachine(install *installation, p plan) (_ *machine, err error) {
	m := &machine{plan: p, install: install}
	// The jailer names the chroot for the program's real file.
	if install.firecracker, err = filepath.EvalSymlinks(install.firecracker); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(m.root(), 0o700); err != nil {
		return nil, err
	}
	files := map[string]string{wire.KernelFile: install.kernel, wire.InitrdFile: install.initrd}
	if p.snapshots && p.workload <= maxSnapshotWorkload {
		if m.shelf = findShelf(snapshotsDir, install, p.size); m.shelf != "" {
			files[wire.ShelfDir] = m.shelf
		}
	}
	orders, err := m.spawn()
	if err != nil {
		return nil, fmt.Errorf("start the jailer: %w", err)
	}
	defer orders.Close()
	// The helper does nothing until it has its orders, and exits if the shim dies first.
	if err = m.save(nil); err == nil && m.cgroup != nil {
		err = m.cgroup.create(m.Pid())
	}
	if err != nil {
		return nil, err
	}
	return m, json.NewEncoder(orders).Encode(wire.Jail{
		Jailer: install.jailer, Firecracker: install.firecracker, Base: m.dir, Root: m.root(), UID: m.uid(), Files: files,
	})
}

// spawn starts the helper that becomes Firecracker, and returns its stdin.
func (m *machine) spawn() (io.WriteCloser, error) {
	stdin, orders, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer stdin.Close()
	cmd := exec.Command(m.install.vmmHelper, "jail")
	cmd.Stdin = stdin
	namespaces := uintptr(syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS)
	if m.netns == "" {
		m.Process, err = m.launch(cmd, namespaces|syscall.CLONE_NEWNET)
	} else {
		err = netns.Do(m.netns, func() (err error) {
			m.Process, err = m.launch(cmd, namespaces)
			return err
		})
	}
	if err != nil {
		return nil, errors.Join(err, orders.Close())
	}
	return orders, nil
}

// launch starts one of the machine's processes in new namespaces, with its output going to the console.
func (m *machine) launch(cmd *exec.Cmd, namespaces uintptr) (*child.Process, error) {
	output, writer, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer writer.Close()
	m.console.readers.Go(func() {
		defer output.Close()
		_, _ = io.Copy(&m.console, output)
	})
	cmd.Stdout, cmd.Stderr, cmd.Env, cmd.SysProcAttr = writer, writer, []string{}, &syscall.SysProcAttr{Cloneflags: namespaces, Setsid: true}
	return child.Start(cmd, nil)
}

func (m *machine) kill() { _ = m.Signal(context.Background(), syscall.SIGKILL) }

// removeMachine kills the machine in dir, if there is one, and removes all that it had.
func removeMachine(dir string) error {
	var r record
	if data, err := os.ReadFile(recordFile(dir)); err == nil && json.Unmarshal(data, &r) == nil {
		r.VMM.Kill()
		if err := unwire(r.NetNS, r.Tapped); err != nil {
			return err
		}
	}
	return os.RemoveAll(dir)
}

// console keeps the end of what the guest, Firecracker and the file servers print.
type console struct {
	readers sync.WaitGroup
	mu      sync.Mutex
	tail    []byte
}

func (c *console) Write(p []byte) (int, error) {
	const keep = 8192
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tail = append(c.tail, p...)
	c.tail = c.tail[max(0, len(c.tail)-keep):]
	return len(p), nil
}

// String leaves out the registers and call trace of a panic, which bury its cause.
func (c *console) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	text := string(c.tail)
	if at := strings.Index(text, "Kernel panic"); at >= 0 {
		line, _, _ := strings.Cut(text[at:], "\n")
		text = text[:at] + line
	}
	return cmp.Or(wire.Printable(text), "nothing")
}
