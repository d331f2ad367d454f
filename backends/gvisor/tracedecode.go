package gvisor

import (
	"cmp"
	"encoding/binary"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	pb "gvisor.dev/gvisor/pkg/sentry/seccheck/points/points_go_proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/syscallarg"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// maxTracked bounds each of a decoder's maps.
const maxTracked = 2048

// processID tells a process from a later one with the same PID.
type processID struct {
	pid     int32
	started int64
}

func processOf(from *pb.ContextData) processID {
	return processID{from.GetThreadGroupId(), from.GetThreadGroupStartTimeNs()}
}

// openFile is a file that was opened for writing: its name, and where that was taken to lead.
type openFile struct {
	name, resolved string
}

// decoder turns the sink's packets into events. See tracePoints for how they follow one another.
type decoder struct {
	watchesExecs bool
	// entered has the threads whose detailed point has come, and whose raw one has not.
	entered map[int32]openFile
	// open has the descriptors of the files that are open for writing, and openCount counts them.
	open      map[processID]map[int64]openFile
	openCount int
	// unnamed has the processes whose last exec could not be read.
	unnamed map[processID]bool
	// dropped is the sink's count of messages that did not fit, and explained how many more are known to be on their way.
	dropped, explained uint32
}

func newDecoder(m *policy.Monitor) *decoder {
	return &decoder{
		watchesExecs: m.Needs(policy.EventExec),
		entered:      map[int32]openFile{},
		open:         map[processID]map[int64]openFile{},
		unnamed:      map[processID]bool{},
	}
}

// decode returns the event in a packet, if it has one, and the container that it came from.
// lost is how many earlier messages have turned out to be missing.
func (d *decoder) decode(packet []byte) (container string, event backends.Event, lost int) {
	const headerSize = 8
	if len(packet) < headerSize || int(binary.NativeEndian.Uint16(packet)) > len(packet) {
		return "", backends.Event{}, 1
	}
	payload := packet[binary.NativeEndian.Uint16(packet):]
	from, event, err := d.decodeMessage(pb.MessageType(binary.NativeEndian.Uint16(packet[2:])), payload)
	lost = d.countDropped(binary.NativeEndian.Uint32(packet[4:]))
	if err != nil {
		return "", backends.Event{}, lost + 1
	}
	event.Pid, event.Parent = int(from.GetThreadGroupId()), int(from.GetParentThreadGroupId())
	event.UID, event.Cwd = from.GetCredentials().GetRealUid(), from.GetCwd()
	return from.GetContainerId(), event, lost
}

// countDropped returns the new drops that no event stands for.
func (d *decoder) countDropped(total uint32) int {
	if total <= d.dropped {
		return 0
	}
	fresh := total - d.dropped
	known := min(fresh, d.explained)
	d.dropped, d.explained = total, d.explained-known
	return int(fresh - known)
}

func (d *decoder) decodeMessage(kind pb.MessageType, payload []byte) (*pb.ContextData, backends.Event, error) {
	switch kind {
	case pb.MessageType_MESSAGE_SENTRY_EXEC:
		var m pb.ExecveInfo
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), execEvent(&m), err
	case pb.MessageType_MESSAGE_SYSCALL_EXECVE:
		var m pb.Execve
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), d.execAttempt(&m), err
	case pb.MessageType_MESSAGE_SYSCALL_CONNECT:
		var m pb.Connect
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), connectEvent(&m), err
	case pb.MessageType_MESSAGE_SYSCALL_OPEN:
		var m pb.Open
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), d.opened(&m), err
	case pb.MessageType_MESSAGE_SYSCALL_CLOSE:
		var m pb.Close
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), d.closed(&m), err
	case pb.MessageType_MESSAGE_SYSCALL_RAW:
		var m pb.Syscall
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), d.returned(&m), err
	}
	return nil, backends.Event{}, nil
}

func execEvent(m *pb.ExecveInfo) backends.Event {
	named := cmp.Or(m.GetExecfn(), m.GetBinaryPath())
	e := backends.Event{Kind: policy.EventExec, File: syscallarg.Absolute(m.GetContextData().GetCwd(), named), Resolved: m.GetBinaryPath(), Args: m.GetArgv()}
	// For a script, the kernel has put the interpreter and its argument in front by now.
	if i := slices.Index(e.Args, named); i > 0 && i <= 2 && path.IsAbs(e.Args[0]) && path.Base(e.Args[0]) != path.Base(named) {
		e.Args, e.Resolved = e.Args[i:], ""
	}
	return e
}

// execAttempt returns an event that counts only if it names a program that a rule denies.
func (d *decoder) execAttempt(m *pb.Execve) backends.Event {
	from := m.GetContextData()
	d.enter(from, openFile{})
	file := syscallarg.Absolute(cmp.Or(m.GetFdPath(), from.GetCwd()), m.GetPathname())
	resolved := syscallarg.ThroughProc(file, from.GetCwd())
	return backends.Event{Kind: policy.EventExec, File: file, Resolved: resolved, Args: m.GetArgv(), Refused: true}
}

func connectEvent(m *pb.Connect) backends.Event {
	to := syscallarg.ParseAddress(m.GetAddress())
	if !to.IsValid() {
		return backends.Event{}
	}
	return backends.Event{Kind: policy.EventConnect, Address: to}
}

func (d *decoder) opened(m *pb.Open) backends.Event {
	if !syscallarg.Modifies(uint64(m.GetFlags())) {
		return backends.Event{}
	}
	from := m.GetContextData()
	base := from.GetCwd()
	if m.GetFd() != unix.AT_FDCWD {
		base = m.GetFdPath()
	}
	name := syscallarg.Absolute(base, m.GetPathname())
	resolved := syscallarg.ThroughProc(name, from.GetCwd())
	d.enter(from, openFile{name: clip(name), resolved: clip(resolved)})
	return backends.Event{Kind: policy.EventWrite, File: name, Resolved: resolved}
}

// clip bounds a path that a decoder keeps.
func clip(file string) string {
	return strings.Clone(file[:min(len(file), unix.PathMax)])
}

func (d *decoder) enter(from *pb.ContextData, file openFile) {
	if len(d.entered) >= maxTracked {
		clear(d.entered)
	}
	d.entered[from.GetThreadId()] = file
}

// closed returns a second event for a written file that turns out to be somewhere else than its name said.
func (d *decoder) closed(m *pb.Close) backends.Event {
	file, written := d.forget(processOf(m.GetContextData()), m.GetFd())
	actual := strings.TrimSuffix(m.GetFdPath(), " (deleted)")
	if !written || !path.IsAbs(actual) || clip(actual) == file.resolved {
		return backends.Event{}
	}
	return backends.Event{Kind: policy.EventWrite, File: file.name, Resolved: actual}
}

// returned takes a raw point, and returns an event if the detailed one before it never came.
func (d *decoder) returned(m *pb.Syscall) backends.Event {
	from, failed := m.GetContextData(), m.GetExit().GetErrorno() != 0
	process := processOf(from)
	file, entered := d.entered[from.GetThreadId()]
	delete(d.entered, from.GetThreadId())
	if failed {
		return backends.Event{}
	}

	var flags uint64
	switch m.GetSysno() {
	case unix.SYS_EXECVE, unix.SYS_EXECVEAT:
		d.forgetAll(process)
		delete(d.unnamed, process)
		if entered || !d.watchesExecs {
			return backends.Event{}
		}
		return d.unreadableExec(process)
	case unix.SYS_SET_TID_ADDRESS, unix.SYS_SCHED_GETAFFINITY:
		return d.started(process, from.GetProcessName())
	case unix.SYS_CLOSE_RANGE:
		d.forgetAll(process)
		return backends.Event{}
	case unix.SYS_OPENAT:
		flags = m.GetArg3()
	case syscallarg.SysOpen:
		flags = m.GetArg2()
	case syscallarg.SysCreat:
		flags = unix.O_CREAT
	}

	// What is left is an open, dup2 or dup3, whose result now names another file.
	fd := m.GetExit().GetResult()
	d.forget(process, fd)
	switch {
	case !syscallarg.Modifies(flags):
		return backends.Event{}
	case !entered:
		d.explained = 1
		return backends.Event{Kind: policy.EventWrite, FileUnknown: true}
	}
	d.remember(process, fd, file)
	return backends.Event{}
}

// unreadableExec returns an event with no program, which sets off only the rules that name none. started follows it up.
func (d *decoder) unreadableExec(process processID) backends.Event {
	d.explained = 2 // this call's entry, and its sentry/execve
	event := backends.Event{Kind: policy.EventExec, ArgsUnknown: true}
	if len(d.unnamed) >= maxTracked {
		// The names of those that are forgotten here would never be judged.
		clear(d.unnamed)
		event.FileUnknown = true
	}
	d.unnamed[process] = true
	return event
}

// started returns a second event for an unreadable exec, once the new program has shown its name.
func (d *decoder) started(process processID, name string) backends.Event {
	if !d.unnamed[process] {
		return backends.Event{}
	}
	delete(d.unnamed, process)
	// The kernel cuts a process's name to this length.
	const maxName = 15
	return backends.Event{Kind: policy.EventExec, File: name, ArgsUnknown: true, FileUnknown: len(name) >= maxName}
}

func (d *decoder) remember(process processID, fd int64, file openFile) {
	if d.openCount >= maxTracked {
		// Most of them belong to processes that exited without closing.
		clear(d.open)
		d.openCount = 0
	}
	if d.open[process] == nil {
		d.open[process] = map[int64]openFile{}
	}
	d.open[process][fd] = file
	d.openCount++
}

func (d *decoder) forget(process processID, fd int64) (file openFile, found bool) {
	files := d.open[process]
	file, found = files[fd]
	if !found {
		return file, false
	}
	delete(files, fd)
	d.openCount--
	if len(files) == 0 {
		delete(d.open, process)
	}
	return file, true
}

func (d *decoder) forgetAll(process processID) {
	d.openCount -= len(d.open[process])
	delete(d.open, process)
}
