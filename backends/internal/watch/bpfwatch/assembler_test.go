package bpfwatch

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

func record(task uint64, recordType byte, data string) []byte {
	return slices.Concat(binary.NativeEndian.AppendUint64(nil, task), []byte{recordType}, []byte(data))
}

// end returns the last record of an event of PID 7, whose parent is 1 and whose UID is 0.
func end(task uint64, kind string, flags uint32) []byte {
	var data []byte
	for _, field := range []uint32{uint32(slices.Index(kinds[:], kind)), flags, 7, 1, 0} {
		data = binary.NativeEndian.AppendUint32(data, field)
	}
	return record(task, recordEnd, string(data))
}

func assemble(records ...[]byte) (events []backends.Event) {
	a := newAssembler(func(file, _ string) (string, bool) { return "/resolved" + file, true })
	for _, r := range records {
		event, complete := a.add(r)
		if complete {
			events = append(events, event)
		}
	}
	return events
}

func TestInterleavedRecordsAreAssembledByTask(t *testing.T) {
	events := assemble(
		record(1, recordBegin, ""),
		record(1, recordName, "./to"),

		record(2, recordBegin, ""),
		record(2, recordName, "../file"),

		record(1, recordName, "ol"),
		record(1, recordResolved, "tool"),
		record(1, recordResolved, "opt"),
		record(1, recordResolved, ""),

		record(2, recordBase, "b"),
		record(2, recordBase, "a"),
		record(2, recordBase, ""),
		end(2, policy.EventWrite, flagByName|flagFailed),

		record(1, recordArgs, "/bin/sh\x00-e\x00./tool\x00o"),
		record(1, recordArgs, "ne\x00"),
		record(1, recordCwd, ""),
		end(1, policy.EventExec, flagScript),
	)
	assert.Equal(t, []backends.Event{
		{Kind: policy.EventWrite, Pid: 7, Parent: 1, File: "/a/file", Resolved: "/resolved/a/file"},
		{
			Kind: policy.EventExec, Pid: 7, Parent: 1, Cwd: "/",
			File: "/tool", Resolved: "/opt/tool", Args: []string{"./tool", "one"},
		},
	}, events)
}

func TestMissingRecordsAreReported(t *testing.T) {
	events := assemble(
		// This path never reaches the root.
		record(1, recordBegin, ""),
		record(1, recordResolved, "file"),
		end(1, policy.EventWrite, 0),

		// This event has lost its earlier records.
		end(1, policy.EventExec, 0),
	)
	assert.Equal(t, []backends.Event{
		{Kind: policy.EventWrite, Pid: 7, Parent: 1, File: ".../file", Resolved: ".../file", FileUnknown: true},
		{Kind: policy.EventExec, Lost: 1},
	}, events)
}

func TestPartialEventsAreBounded(t *testing.T) {
	a := newAssembler(nil)
	args := string(make([]byte, 64<<10))
	for task := range uint64(3 * maxPartialEvents) {
		a.add(record(task, recordBegin, ""))
		if task < 1000 {
			a.add(record(task, recordArgs, args))
		}
		require.LessOrEqual(t, len(a.byTask), maxPartialEvents+1)
		require.Less(t, a.size, maxPartialBytes+2*len(args))
	}
}

func FuzzRecords(f *testing.F) {
	f.Add(record(1, recordBegin, ""), record(1, recordArgs, "a\x00b"), end(1, policy.EventExec, flagScript))
	f.Add(record(1, recordBegin, ""), record(1, recordResolved, "/"), end(1, policy.EventWrite, flagFIFO))
	f.Fuzz(func(t *testing.T, first, second, third []byte) {
		for _, event := range assemble(first, second, third) {
			require.True(t, event.Lost > 0 || slices.Contains(kinds[:], event.Kind))
		}
	})
}
