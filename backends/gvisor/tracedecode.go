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

const (
	// maxTracked bounds each of a decoder's maps.
	maxTracked = 2048
	// minHeaderSize is the size of a packet's header: its own size and the message type, as 16 bits each, and then the
	// number of messages that the sink has dropped so far, as 32 bits.
	minHeaderSize = 8
	// maxProcessName is the length to which the kernel truncates a process's name (TASK_COMM_LEN, less the NUL).
	maxProcessName = 15
)

// processID identifies a process even if its PID is reused.
type processID struct {
	pid     int32
	started int64
}

func processOf(caller *pb.ContextData) processID {
	return processID{pid: caller.GetThreadGroupId(), started: caller.GetThreadGroupStartTimeNs()}
}

// decoder turns the packets of seccheck's remote sink into events. tracePoints explains the detailed and raw points,
// and the order in which they arrive. An event with no Kind means that there is nothing to report.
type decoder struct {
	monitorsExecs bool
	// inSyscall holds the threads whose detailed point has arrived and whose raw point has not, by thread ID. For an
	// open, the value is the file that is being opened.
	inSyscall map[int32]openFile
	openFiles openFiles
	// unnamed holds the processes whose last exec could not be read.
	unnamed map[processID]bool
	// dropped is the sink's latest count of the messages that did not fit.
	dropped uint32
	// expectedDrops is how many further drops an event has already been reported for.
	expectedDrops uint32
}

func newDecoder(monitor *policy.Monitor) *decoder {
	return &decoder{
		monitorsExecs: monitor.Needs(policy.EventExec),
		inSyscall:     map[int32]openFile{},
		openFiles:     openFiles{byProcess: map[processID]map[int64]openFile{}},
		unnamed:       map[processID]bool{},
	}
}

// decode returns the event in a packet, and the ID of the container that it came from. lost is the number of messages
// that have turned out to be missing or malformed.
func (d *decoder) decode(packet []byte) (containerID string, event backends.Event, lost int) {
	if len(packet) < minHeaderSize {
		return "", backends.Event{}, 1
	}
	headerSize := int(binary.NativeEndian.Uint16(packet))
	messageType := pb.MessageType(binary.NativeEndian.Uint16(packet[2:]))
	dropped := binary.NativeEndian.Uint32(packet[4:])
	if headerSize > len(packet) {
		return "", backends.Event{}, 1
	}

	// The message is decoded first, because it may account for the drops that its own header counts.
	caller, event, err := d.decodeMessage(messageType, packet[headerSize:])
	lost = d.countDropped(dropped)
	if err != nil {
		return "", backends.Event{}, lost + 1
	}

	event.Pid = int(caller.GetThreadGroupId())
	event.Parent = int(caller.GetParentThreadGroupId())
	event.UID = caller.GetCredentials().GetRealUid()
	event.Cwd = caller.GetCwd()
	return caller.GetContainerId(), event, lost
}

// countDropped takes the sink's total of drops, and returns how many are new and not accounted for by an event.
func (d *decoder) countDropped(total uint32) int {
	if total <= d.dropped {
		return 0
	}
	added := total - d.dropped
	expected := min(added, d.expectedDrops)

	d.dropped = total
	d.expectedDrops -= expected
	return int(added - expected)
}

func (d *decoder) decodeMessage(messageType pb.MessageType, payload []byte) (*pb.ContextData, backends.Event, error) {
	switch messageType {
	case pb.MessageType_MESSAGE_SENTRY_EXEC:
		var m pb.ExecveInfo
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), onExec(&m), err
	case pb.MessageType_MESSAGE_SYSCALL_EXECVE:
		var m pb.Execve
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), d.onExecAttempt(&m), err
	case pb.MessageType_MESSAGE_SYSCALL_CONNECT:
		var m pb.Connect
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), onConnect(&m), err
	case pb.MessageType_MESSAGE_SYSCALL_OPEN:
		var m pb.Open
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), d.onOpen(&m), err
	case pb.MessageType_MESSAGE_SYSCALL_CLOSE:
		var m pb.Close
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), d.onClose(&m), err
	case pb.MessageType_MESSAGE_SYSCALL_RAW:
		var m pb.Syscall
		err := proto.Unmarshal(payload, &m)
		return m.GetContextData(), d.onSyscallExit(&m), err
	}
	return nil, backends.Event{}, nil
}

// onExec handles sentry/execve, which follows an exec that has loaded its program.
func onExec(m *pb.ExecveInfo) backends.Event {
	name := cmp.Or(m.GetExecfn(), m.GetBinaryPath())
	event := backends.Event{
		Kind:     policy.EventExec,
		File:     syscallarg.Absolute(m.GetContextData().GetCwd(), name),
		Resolved: m.GetBinaryPath(),
		Args:     m.GetArgv(),
	}

	// For a script, the kernel has by now put the interpreter and its optional argument in front of the script's name,
	// and the binary is the interpreter.
	i := slices.Index(event.Args, name)
	isScript := (i == 1 || i == 2) && path.IsAbs(event.Args[0]) && path.Base(event.Args[0]) != path.Base(name)
	if isScript {
		event.Args = event.Args[i:]
		event.Resolved = ""
	}
	return event
}

// onExecAttempt handles the entry to execve(2) or execveat(2). The event is marked as refused, and the tracer reports
// it only if it names a program that a rule denies.
func (d *decoder) onExecAttempt(m *pb.Execve) backends.Event {
	caller := m.GetContextData()
	d.enterSyscall(caller, openFile{})

	file := syscallarg.Absolute(cmp.Or(m.GetFdPath(), caller.GetCwd()), m.GetPathname())
	return backends.Event{
		Kind:     policy.EventExec,
		File:     file,
		Resolved: syscallarg.ResolveProcLinks(file, caller.GetCwd()),
		Args:     m.GetArgv(),
		Refused:  true,
	}
}

func onConnect(m *pb.Connect) backends.Event {
	address := syscallarg.ParseAddress(m.GetAddress())
	if !address.IsValid() {
		return backends.Event{}
	}
	return backends.Event{Kind: policy.EventConnect, Address: address}
}

// onOpen handles the entry to open(2), openat(2) or creat(2).
func (d *decoder) onOpen(m *pb.Open) backends.Event {
	if !syscallarg.Modifies(uint64(m.GetFlags())) {
		return backends.Event{}
	}

	caller := m.GetContextData()
	dir := caller.GetCwd()
	if m.GetFd() != unix.AT_FDCWD {
		dir = m.GetFdPath()
	}
	name := syscallarg.Absolute(dir, m.GetPathname())
	resolved := syscallarg.ResolveProcLinks(name, caller.GetCwd())

	d.enterSyscall(caller, openFile{name: truncatePath(name), resolved: truncatePath(resolved)})
	return backends.Event{Kind: policy.EventWrite, File: name, Resolved: resolved}
}

// enterSyscall records that a thread's detailed point has arrived.
func (d *decoder) enterSyscall(caller *pb.ContextData, file openFile) {
	if len(d.inSyscall) >= maxTracked {
		clear(d.inSyscall)
	}
	d.inSyscall[caller.GetThreadId()] = file
}

// onClose returns a second event for a written file if its real path differs from the one that its open reported.
func (d *decoder) onClose(m *pb.Close) backends.Event {
	file, written := d.openFiles.remove(processOf(m.GetContextData()), m.GetFd())
	actual := strings.TrimSuffix(m.GetFdPath(), " (deleted)")
	if !written || !path.IsAbs(actual) || truncatePath(actual) == file.resolved {
		return backends.Event{}
	}
	return backends.Event{Kind: policy.EventWrite, File: file.name, Resolved: actual}
}

// onSyscallExit handles a raw point. It returns an event if the detailed point before it never arrived.
func (d *decoder) onSyscallExit(m *pb.Syscall) backends.Event {
	caller := m.GetContextData()
	process := processOf(caller)
	file, sawEntry := d.inSyscall[caller.GetThreadId()]
	delete(d.inSyscall, caller.GetThreadId())
	if m.GetExit().GetErrorno() != 0 {
		return backends.Event{}
	}

	switch m.GetSysno() {
	case unix.SYS_EXECVE, unix.SYS_EXECVEAT:
		d.openFiles.removeAll(process)
		delete(d.unnamed, process)
		if sawEntry || !d.monitorsExecs {
			return backends.Event{}
		}
		return d.onUnreadableExec(process)
	case unix.SYS_SET_TID_ADDRESS, unix.SYS_SCHED_GETAFFINITY:
		return d.onProgramStart(process, caller.GetProcessName())
	case unix.SYS_CLOSE_RANGE:
		d.openFiles.removeAll(process)
		return backends.Event{}
	}

	// What is left is an open, dup2 or dup3. The descriptor that it returns no longer refers to its earlier file.
	fd := m.GetExit().GetResult()
	d.openFiles.remove(process, fd)
	if !syscallarg.Modifies(openFlags(m)) {
		return backends.Event{}
	}
	if !sawEntry {
		d.expectedDrops = 1
		return backends.Event{Kind: policy.EventWrite, FileUnknown: true}
	}
	d.openFiles.add(process, fd, file)
	return backends.Event{}
}

// openFlags returns the flags of a system call that opens a file, and 0 for any other.
func openFlags(m *pb.Syscall) uint64 {
	switch m.GetSysno() {
	case unix.SYS_OPENAT:
		return m.GetArg3()
	case syscallarg.SysOpen:
		return m.GetArg2()
	case syscallarg.SysCreat:
		return unix.O_CREAT
	default:
		return 0
	}
}

// onUnreadableExec returns an event with no program, which matches only the rules that name none. onProgramStart
// follows it with the program's name.
func (d *decoder) onUnreadableExec(process processID) backends.Event {
	// Both the entry to this call and its sentry/execve are dropped.
	d.expectedDrops = 2

	event := backends.Event{Kind: policy.EventExec, ArgsUnknown: true}
	if len(d.unnamed) >= maxTracked {
		// The rules will never see the names of the processes that are forgotten here, so this event fails closed.
		clear(d.unnamed)
		event.FileUnknown = true
	}
	d.unnamed[process] = true
	return event
}

// onProgramStart returns a second event for an unreadable exec, once the new program has shown its name.
func (d *decoder) onProgramStart(process processID, name string) backends.Event {
	if !d.unnamed[process] {
		return backends.Event{}
	}
	delete(d.unnamed, process)
	return backends.Event{Kind: policy.EventExec, File: name, ArgsUnknown: true, FileUnknown: len(name) >= maxProcessName}
}
