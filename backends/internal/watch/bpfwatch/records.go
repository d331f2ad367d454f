package bpfwatch

import (
	"bytes"
	"encoding/binary"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// These are the values of enum record_type in bpf/report.h, which describes them.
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

// These are the values of enum event_flags.
const (
	flagFailed = 1 << iota
	flagRefused
	flagArgsTruncated
	flagScript
	flagFIFO
	flagByName
)

// kinds is indexed by enum event_kind.
var kinds = [...]string{policy.EventExec, policy.EventConnect, policy.EventWrite}

const (
	// headerSize is the size of what every record starts with: the address of its task_struct, and one byte for its
	// type.
	headerSize = 9
	// summarySize is the size of struct summary.
	summarySize = 20
)

// summary is the data of an event's last record. It mirrors struct summary in bpf/report.h.
type summary struct {
	kind, flags, pid, parent, uid uint32
}

// parseSummary reports false if the data is malformed.
func parseSummary(data []byte) (summary, bool) {
	if len(data) < summarySize {
		return summary{}, false
	}
	s := summary{
		kind:   binary.NativeEndian.Uint32(data[0:]),
		flags:  binary.NativeEndian.Uint32(data[4:]),
		pid:    binary.NativeEndian.Uint32(data[8:]),
		parent: binary.NativeEndian.Uint32(data[12:]),
		uid:    binary.NativeEndian.Uint32(data[16:]),
	}
	return s, int(s.kind) < len(kinds)
}

func (s summary) has(flag uint32) bool { return s.flags&flag != 0 }

// dentryPath is a path that the programs read by walking up the dentries, so its components arrive last one first.
type dentryPath struct {
	// reversed holds the components in the order of their arrival, each followed by a slash.
	reversed []byte
	// complete is true if the walk reached the root, which the programs mark with an empty component.
	complete bool
}

func (p *dentryPath) add(component []byte) {
	p.complete = len(component) == 0
	if !p.complete {
		p.reversed = append(p.reversed, component...)
		p.reversed = append(p.reversed, '/')
	}
}

// String returns the path, or "" if none was sent. An incomplete path starts with "..." in place of its first
// components.
func (p *dentryPath) String() string {
	if len(p.reversed) == 0 && p.complete {
		return "/"
	}

	var text strings.Builder
	text.Grow(len(p.reversed))
	if len(p.reversed) > 0 && !p.complete {
		text.WriteString("...")
	}
	for rest := p.reversed; len(rest) > 0; {
		rest = rest[:len(rest)-1] // This drops the slash after the component.
		start := bytes.LastIndexByte(rest, '/') + 1
		text.WriteByte('/')
		text.Write(rest[start:])
		rest = rest[:start]
	}
	return text.String()
}
