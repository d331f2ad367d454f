package bpfwatch

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

func TestTheObjectFileIsOfTheseSources(t *testing.T) {
	hash := sha256.New()
	for _, name := range []string{"programs.c", "kernel.h", "lsm.h", "report.h", "tracepoints.h"} {
		source, err := os.ReadFile("bpf/" + name)
		require.NoError(t, err)
		hash.Write(source)
	}
	assert.True(t, bytes.Contains(object, fmt.Appendf(nil, "%x", hash.Sum(nil))), "run make generate")
}

func record(task uint64, recordType byte, data string) []byte {
	return slices.Concat(binary.NativeEndian.AppendUint64(nil, task), []byte{recordType}, []byte(data))
}

func words(values ...uint32) (text string) {
	for _, value := range values {
		text += string(binary.NativeEndian.AppendUint32(nil, value))
	}
	return text
}

func end(task uint64, kind string, flags uint32) []byte {
	return record(task, recordEnd, words(uint32(slices.Index(kinds[:], kind)), flags, 7, 1, 0))
}

func assemble(records ...[]byte) (events []backends.Event) {
	a := newAssembler(func(file, _ string) (string, bool) { return "/resolved" + file, true })
	for _, r := range records {
		if event, complete := a.add(r); complete {
			events = append(events, event)
		}
	}
	return events
}

func TestInterleavedRecordsMakeWholeEvents(t *testing.T) {
	events := assemble(
		record(1, recordBegin, ""), record(1, recordName, "./to"),
		record(2, recordBegin, ""), record(2, recordName, "../file"),
		record(1, recordName, "ol"), record(1, recordResolved, "tool"), record(1, recordResolved, "opt"), record(1, recordResolved, ""),
		record(2, recordBase, "b"), record(2, recordBase, "a"), record(2, recordBase, ""), end(2, policy.EventWrite, flagByName|flagFailed),
		record(1, recordArgs, "/bin/sh\x00-e\x00./tool\x00o"), record(1, recordArgs, "ne\x00"), record(1, recordCwd, ""),
		end(1, policy.EventExec, flagScript),
	)
	assert.Equal(t, []backends.Event{
		{Kind: policy.EventWrite, Pid: 7, Parent: 1, File: "/a/file", Resolved: "/resolved/a/file"},
		{Kind: policy.EventExec, Pid: 7, Parent: 1, Cwd: "/", File: "/tool", Resolved: "/opt/tool", Args: []string{"./tool", "one"}},
	}, events)
}

func TestWhatIsMissingIsSaid(t *testing.T) {
	events := assemble(
		record(1, recordBegin, ""), record(1, recordResolved, "file"), end(1, policy.EventWrite, 0),
		end(1, policy.EventExec, 0),
	)
	assert.Equal(t, []backends.Event{
		{Kind: policy.EventWrite, Pid: 7, Parent: 1, File: ".../file", Resolved: ".../file", FileUnknown: true},
		{Kind: policy.EventExec, Lost: 1},
	}, events)
}

func TestEventsThatNeverEndAreBounded(t *testing.T) {
	a := newAssembler(nil)
	args := string(make([]byte, 64<<10))
	for task := range uint64(3 * maxUnfinished) {
		a.add(record(task, recordBegin, ""))
		if task < 1000 {
			a.add(record(task, recordArgs, args))
		}
		require.LessOrEqual(t, len(a.byTask), maxUnfinished+1)
		require.Less(t, a.size, maxUnfinishedBytes+2*len(args))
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
