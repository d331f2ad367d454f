package gvisor

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"net"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	pb "gvisor.dev/gvisor/pkg/sentry/seccheck/points/points_go_proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/tap"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// trace receives what a sandbox's kernel reports through its seccheck sink. A nil one does nothing.
type trace struct {
	listener *net.UnixListener
	done     chan struct{}
	// first gets what belongs to no container.
	first func(backends.Event)

	mu      sync.Mutex
	reports map[string]func(backends.Event) // by container
	// hidden are the programs that a rule denies, in any of the containers.
	hidden []string
}

type tracePoint struct {
	Name     string   `json:"name"`
	Optional []string `json:"optional_fields,omitempty"`
	Context  []string `json:"context_fields"`
}

func tracePoints(m *policy.Monitor) (points []tracePoint) {
	add := func(needed bool, name string, optional ...string) {
		if needed {
			points = append(points, tracePoint{name, optional, []string{"container_id", "group_id", "parent_thread_group_id", "credentials", "cwd"}})
		}
	}
	add(m.Needs(policy.EventExec), "sentry/execve")
	add(slices.ContainsFunc(m.Rules, func(r policy.MonitorRule) bool { return r.Action == policy.ActionDeny }), "syscall/execve/enter") // its exit comes before the file is opened
	add(m.Needs(policy.EventConnect), "syscall/connect/enter")
	add(m.Needs(policy.EventWrite), "syscall/openat/enter", "fd_path")
	add(m.Needs(policy.EventWrite) && runtime.GOARCH == "amd64", "syscall/open/enter")
	add(m.Needs(policy.EventWrite) && runtime.GOARCH == "amd64", "syscall/creat/enter")
	return points
}

// startTrace listens for a new sandbox, and adds the flag that makes it report.
func startTrace(c *container, req *backends.CreateRequest) (*trace, error) {
	points, err := json.Marshal(tracePoints(&req.Decision.Monitor))
	if err != nil || len(req.Decision.Monitor.Reported()) == 0 {
		return nil, err
	}
	socket, config := filepath.Join(c.runsc.Root, "trace"), filepath.Join(req.Bundle, "trace.json")
	// The sandbox waits for room on the socket, so that a busy shim loses nothing.
	session := `{"trace_session":{"name":"Default","points":` + string(points) +
		`,"sinks":[{"name":"remote","config":{"endpoint":"` + socket + `","retries":1000000,"backoff_max":"5ms"}}]}}`
	if err := errors.Join(os.MkdirAll(c.runsc.Root, 0o711), os.WriteFile(config, []byte(session), 0o600)); err != nil {
		return nil, err
	}
	t := &trace{done: make(chan struct{}), first: req.Report, hidden: req.Decision.Monitor.Hidden, reports: map[string]func(backends.Event){}}
	if t.listener, err = net.ListenUnix("unixpacket", &net.UnixAddr{Name: socket}); err != nil {
		return nil, err
	}
	c.runsc.Config["pod-init-config"] = config
	go t.receive()
	return t, nil
}

// follow sends a container's events to report, or with nil stops that.
func (t *trace) follow(id string, report func(backends.Event), hidden ...string) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.hidden = slices.Compact(slices.Sorted(slices.Values(slices.Concat(t.hidden, hidden))))
	if t.reports[id] = report; report == nil {
		delete(t.reports, id)
	}
}

func (t *trace) receive() {
	defer close(t.done)
	conn, err := t.listener.Accept()
	if _ = t.listener.Close(); err != nil {
		return
	}
	defer conn.Close()
	packet := make([]byte, 256<<10) // more than the sender's buffer
	hello, _ := proto.Marshal(&pb.Handshake{Version: 1})
	if _, err := conn.Read(packet); err != nil {
		return
	}
	_, _ = conn.Write(hello)
	var dropped uint32
	for {
		n, err := conn.Read(packet)
		if err != nil {
			return
		}
		id, event, droppedNow := decodePacket(packet[:n])
		if droppedNow > dropped {
			t.first(backends.Event{Lost: int(droppedNow - dropped)})
			dropped = droppedNow
		}
		t.mu.Lock()
		report, hidden := t.reports[id], t.hidden
		t.mu.Unlock()
		if report == nil {
			report = t.first
		}
		if event.Refused && !slices.Contains(hidden, event.File) {
			continue
		}
		if event.Kind != "" || event.Lost > 0 {
			report(event)
		}
	}
}

// close waits a moment for the last events of a sandbox that has ended.
func (t *trace) close() {
	if t == nil {
		return
	}
	_ = t.listener.Close()
	select {
	case <-t.done:
	case <-time.After(5 * time.Second):
	}
}

// decodePacket also returns how many the sandbox has dropped so far.
func decodePacket(packet []byte) (id string, e backends.Event, dropped uint32) {
	const headerSize = 8
	if len(packet) < headerSize || int(binary.NativeEndian.Uint16(packet)) > len(packet) {
		return "", backends.Event{Lost: 1}, 0
	}
	payload, dropped := packet[binary.NativeEndian.Uint16(packet):], binary.NativeEndian.Uint32(packet[4:])
	var from *pb.ContextData
	var err error
	switch pb.MessageType(binary.NativeEndian.Uint16(packet[2:])) {
	case pb.MessageType_MESSAGE_SENTRY_EXEC:
		var m pb.ExecveInfo
		err = proto.Unmarshal(payload, &m)
		from = m.GetContextData()
		e = execEvent(&m)
	case pb.MessageType_MESSAGE_SYSCALL_EXECVE:
		var m pb.Execve
		err = proto.Unmarshal(payload, &m)
		from = m.GetContextData()
		// receive keeps it only if it names a covered program.
		e = backends.Event{Kind: policy.EventExec, File: tap.Absolute(from.GetCwd(), m.GetPathname()), Args: m.GetArgv(), Refused: true}
	case pb.MessageType_MESSAGE_SYSCALL_CONNECT:
		var m pb.Connect
		if err = proto.Unmarshal(payload, &m); tap.ParseAddress(m.GetAddress()).IsValid() {
			from, e = m.GetContextData(), backends.Event{Kind: policy.EventConnect, Address: tap.ParseAddress(m.GetAddress())}
		}
	case pb.MessageType_MESSAGE_SYSCALL_OPEN:
		var m pb.Open
		if err = proto.Unmarshal(payload, &m); m.GetFlags()&unix.O_ACCMODE != unix.O_RDONLY {
			from = m.GetContextData()
			base := from.GetCwd()
			if m.GetFd() != unix.AT_FDCWD {
				base = m.GetFdPath()
			}
			e = backends.Event{Kind: policy.EventWrite, File: tap.Absolute(base, m.GetPathname())}
		}
	}
	if err != nil {
		return "", backends.Event{Lost: 1}, dropped
	}
	e.Pid, e.Parent, e.UID, e.Cwd = int(from.GetThreadGroupId()), int(from.GetParentThreadGroupId()), from.GetCredentials().GetRealUid(), from.GetCwd()
	return from.GetContainerId(), e, dropped
}

func execEvent(m *pb.ExecveInfo) backends.Event {
	named := cmp.Or(m.GetExecfn(), m.GetBinaryPath())
	e := backends.Event{Kind: policy.EventExec, File: tap.Absolute(m.GetContextData().GetCwd(), named), Resolved: m.GetBinaryPath(), Args: m.GetArgv()}
	// For a script, the kernel has put the interpreter and its argument in front by now.
	if i := slices.Index(e.Args, named); i > 0 && i <= 2 && path.IsAbs(e.Args[0]) && path.Base(e.Args[0]) != path.Base(named) {
		e.Args, e.Resolved = e.Args[i:], ""
	}
	return e
}
