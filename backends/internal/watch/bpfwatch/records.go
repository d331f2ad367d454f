package bpfwatch

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"path"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/syscallarg"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// The values of enum record_type in bpf/report.h, which describes them.
const (
	recordBegin = iota
	recordName
	recordArgs
	recordAddress
	recordResolved
	recordCwd
	recordBase
	recordEnd
)

// The values of enum event_flags.
const (
	flagFailed = 1 << iota
	flagRefused
	flagArgsCut
	flagScript
	flagFIFO
	flagByName
)

// kinds is indexed by enum event_kind.
var kinds = [...]string{policy.EventExec, policy.EventConnect, policy.EventWrite}

const (
	// A record starts with the address of its task, and its type.
	headerSize  = 9
	summarySize = 20
	// An exec that fails halfway, and an event that did not fit, never end. These bound what is kept of such.
	maxUnfinished      = 4096
	maxUnfinishedBytes = 16 << 20
)

// dentryPath is a path whose components arrive last one first.
type dentryPath struct {
	// reversed has a slash after each component.
	reversed []byte
	whole    bool
}

func (p *dentryPath) add(component []byte) {
	p.whole = len(component) == 0
	if !p.whole {
		p.reversed = append(append(p.reversed, component...), '/')
	}
}

// String returns the path. One that is not whole starts with "..." in place of its first components.
func (p *dentryPath) String() string {
	if len(p.reversed) == 0 && p.whole {
		return "/"
	}
	var text strings.Builder
	text.Grow(len(p.reversed))
	if len(p.reversed) > 0 && !p.whole {
		text.WriteString("...")
	}
	for rest := p.reversed; len(rest) > 0; {
		rest = rest[:len(rest)-1]
		start := bytes.LastIndexByte(rest, '/') + 1
		text.WriteByte('/')
		text.Write(rest[start:])
		rest = rest[:start]
	}
	return text.String()
}

// unfinished is an event whose last record has yet to come.
type unfinished struct {
	size                int
	name, args, address []byte
	resolved, cwd, base dentryPath
}

// assembler puts events together. The records of different tasks may be interleaved.
type assembler struct {
	// resolve follows the symlinks in a path, and reports whether it could.
	resolve func(file, cwd string) (string, bool)
	byTask  map[uint64]*unfinished
	size    int
}

func newAssembler(resolve func(file, cwd string) (string, bool)) *assembler {
	return &assembler{resolve: resolve, byTask: map[uint64]*unfinished{}}
}

// add takes the next record, and returns the event that it completes, if any.
func (a *assembler) add(record []byte) (event backends.Event, complete bool) {
	if len(record) < headerSize {
		return backends.Event{Lost: 1}, true
	}
	if len(a.byTask) > maxUnfinished || a.size > maxUnfinishedBytes {
		// Any of them that does end is counted as lost.
		clear(a.byTask)
		a.size = 0
	}
	task, recordType, data := binary.NativeEndian.Uint64(record), record[8], record[headerSize:]
	switch recordType {
	case recordBegin:
		a.take(task)
		a.byTask[task] = &unfinished{}
		return backends.Event{}, false
	case recordEnd:
		return a.end(a.take(task), data)
	}

	u := a.byTask[task]
	if u == nil {
		return backends.Event{}, false
	}
	u.size += len(record)
	a.size += len(record)
	switch recordType {
	case recordName:
		u.name = append(u.name, data...)
	case recordArgs:
		u.args = append(u.args, data...)
	case recordAddress:
		u.address = append(u.address, data...)
	case recordResolved:
		u.resolved.add(data)
	case recordCwd:
		u.cwd.add(data)
	case recordBase:
		u.base.add(data)
	}
	return backends.Event{}, false
}

func (a *assembler) take(task uint64) *unfinished {
	u := a.byTask[task]
	if u != nil {
		delete(a.byTask, task)
		a.size -= u.size
	}
	return u
}

func (a *assembler) end(u *unfinished, summary []byte) (event backends.Event, complete bool) {
	if len(summary) < summarySize {
		return backends.Event{Lost: 1}, true
	}
	field := func(index int) uint32 { return binary.NativeEndian.Uint32(summary[4*index:]) }
	kind, flags := field(0), field(1)
	if int(kind) >= len(kinds) {
		return backends.Event{Lost: 1}, true
	}
	if u == nil {
		return backends.Event{Kind: kinds[kind], Lost: 1}, true
	}

	event = backends.Event{Kind: kinds[kind], Pid: int(field(2)), Parent: int(field(3)), UID: field(4), Cwd: u.cwd.String()}
	if event.Kind == policy.EventConnect {
		event.Address = syscallarg.ParseAddress(u.address)
		// The kernel refuses an address that is too short.
		return event, event.Address.IsValid()
	}
	a.setFile(&event, u, flags)
	if event.Kind == policy.EventExec {
		setArgs(&event, u, flags)
	}
	// runc opens this after it has loaded the seccomp filter, to wait for Start.
	isStartFIFO := flags&flagFIFO != 0 && path.Base(event.Resolved) == "exec.fifo"
	nameless := flags&flagFailed != 0 && event.File == ""
	return event, !isStartFIFO && !nameless
}

func (a *assembler) setFile(event *backends.Event, u *unfinished, flags uint32) {
	if len(u.name) > 0 {
		event.File = syscallarg.Absolute(cmp.Or(u.base.String(), event.Cwd), string(u.name))
	}
	if flags&flagByName != 0 {
		found := path.IsAbs(event.File)
		if found {
			event.Resolved, found = a.resolve(event.File, event.Cwd)
		}
		// An attempt that failed has done nothing that a rule must guess at.
		event.FileUnknown = !found && flags&flagFailed == 0 && event.Kind == policy.EventWrite
		return
	}
	event.Resolved = u.resolved.String()
	event.File = cmp.Or(event.File, event.Resolved)
	event.FileUnknown = !u.resolved.whole
}

func setArgs(event *backends.Event, u *unfinished, flags uint32) {
	if flags&flagFailed != 0 {
		// The kernel had not read the arguments yet.
		event.Args = []string{event.File}
		event.Refused = flags&flagRefused != 0
		return
	}
	event.Args = strings.Split(strings.TrimSuffix(string(u.args), "\x00"), "\x00")
	event.ArgsUnknown = flags&flagArgsCut != 0
	// For a script, the kernel has put the interpreter and its argument in front of the script's name.
	if name := slices.Index(event.Args, string(u.name)); flags&flagScript != 0 && name > 0 {
		event.Args = event.Args[name:]
	}
}
