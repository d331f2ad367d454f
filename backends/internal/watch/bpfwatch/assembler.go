package bpfwatch

import (
	"cmp"
	"encoding/binary"
	"path"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/syscallarg"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// An exec that fails halfway, and an event that did not fit in the ring buffer, never get their last record. These
// constants bound what is kept of such events.
const (
	maxPartialEvents = 4096
	maxPartialBytes  = 16 << 20
)

// partialEvent is an event whose last record has not arrived yet.
type partialEvent struct {
	// size is the total size of its records.
	size                int
	name, args, address []byte
	resolved, cwd, base dentryPath
}

func (p *partialEvent) add(recordType byte, data []byte) {
	switch recordType {
	case recordName:
		p.name = append(p.name, data...)
	case recordArgs:
		p.args = append(p.args, data...)
	case recordAddress:
		p.address = append(p.address, data...)
	case recordResolved:
		p.resolved.add(data)
	case recordCwd:
		p.cwd.add(data)
	case recordBase:
		p.base.add(data)
	}
}

// assembler joins the ring buffer's records into events. The records of different tasks may be interleaved.
type assembler struct {
	// resolve follows the symlinks in a path, and reports whether it could.
	resolve func(file, cwd string) (string, bool)
	byTask  map[uint64]*partialEvent
	// size is the total size of the partial events.
	size int
}

func newAssembler(resolve func(file, cwd string) (string, bool)) *assembler {
	return &assembler{resolve: resolve, byTask: map[uint64]*partialEvent{}}
}

// add takes the next record. If that completes an event which is to be reported, it returns the event and true.
func (a *assembler) add(record []byte) (backends.Event, bool) {
	if len(record) < headerSize {
		return backends.Event{Lost: 1}, true
	}
	task := binary.NativeEndian.Uint64(record)
	recordType := record[headerSize-1]
	data := record[headerSize:]

	if len(a.byTask) > maxPartialEvents || a.size > maxPartialBytes {
		// If the last record of one of these does arrive, that event is counted as lost.
		clear(a.byTask)
		a.size = 0
	}

	switch recordType {
	case recordBegin:
		a.remove(task)
		a.byTask[task] = &partialEvent{}
	case recordEnd:
		partial := a.remove(task)
		return a.finish(partial, data)
	default:
		if partial := a.byTask[task]; partial != nil {
			partial.add(recordType, data)
			partial.size += len(record)
			a.size += len(record)
		}
	}
	return backends.Event{}, false
}

// remove forgets a task's partial event, and returns it or nil.
func (a *assembler) remove(task uint64) *partialEvent {
	partial := a.byTask[task]
	if partial != nil {
		delete(a.byTask, task)
		a.size -= partial.size
	}
	return partial
}

// finish builds an event from its earlier records and the data of its last one, and reports whether it is to be
// reported.
func (a *assembler) finish(partial *partialEvent, data []byte) (backends.Event, bool) {
	sum, ok := parseSummary(data)
	if !ok {
		return backends.Event{Lost: 1}, true
	}
	if partial == nil {
		return backends.Event{Kind: kinds[sum.kind], Lost: 1}, true
	}

	event := backends.Event{
		Kind:   kinds[sum.kind],
		Pid:    int(sum.pid),
		Parent: int(sum.parent),
		UID:    sum.uid,
		Cwd:    partial.cwd.String(),
	}
	if event.Kind == policy.EventConnect {
		event.Address = syscallarg.ParseAddress(partial.address)
		// An address that is too short is not an event, because the kernel refuses it.
		return event, event.Address.IsValid()
	}

	a.setFile(&event, partial, sum)
	if event.Kind == policy.EventExec {
		setArgs(&event, partial, sum)
	}

	// runc init opens exec.fifo to wait for Start, after it has loaded the seccomp filter.
	isExecFIFO := sum.has(flagFIFO) && path.Base(event.Resolved) == "exec.fifo"
	failedWithoutName := sum.has(flagFailed) && event.File == ""
	return event, !isExecFIFO && !failedWithoutName
}

// setFile sets the event's File, Resolved and FileUnknown.
func (a *assembler) setFile(event *backends.Event, partial *partialEvent, sum summary) {
	if len(partial.name) > 0 {
		dir := cmp.Or(partial.base.String(), event.Cwd)
		event.File = syscallarg.Absolute(dir, string(partial.name))
	}
	if !sum.has(flagByName) {
		event.Resolved = partial.resolved.String()
		event.File = cmp.Or(event.File, event.Resolved)
		event.FileUnknown = !partial.resolved.complete
		return
	}

	known := false
	if path.IsAbs(event.File) {
		event.Resolved, known = a.resolve(event.File, event.Cwd)
	}
	// A failed attempt has changed nothing, so the rules need not assume the worst about its path.
	event.FileUnknown = !known && !sum.has(flagFailed) && event.Kind == policy.EventWrite
}

// setArgs sets an exec's Args, ArgsUnknown and Refused.
func setArgs(event *backends.Event, partial *partialEvent, sum summary) {
	if sum.has(flagFailed) {
		// The exec failed before the kernel read the arguments.
		event.Args = []string{event.File}
		event.Refused = sum.has(flagRefused)
		return
	}

	event.Args = strings.Split(strings.TrimSuffix(string(partial.args), "\x00"), "\x00")
	event.ArgsUnknown = sum.has(flagArgsTruncated)

	// For a script, the kernel has put the interpreter and its optional argument in front of the script's name.
	if i := slices.Index(event.Args, string(partial.name)); sum.has(flagScript) && i > 0 {
		event.Args = event.Args[i:]
	}
}
