package audit

import (
	"errors"
	"math"
	"strconv"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	maxDepth = 32
	// maxEntries bounds the memory that the lists of one line take.
	maxEntries = 150_000
)

// decoder reads one line as a Record. encoding/json takes several times as long, which is most of the time that a
// large log takes to read. FuzzDecode holds the two to the same results.
//
// After a failure the record has the fields and list entries that came before it.
type decoder struct {
	line []byte
	// text is a copy of line, of which the record's strings are parts.
	text           string
	at             int
	depth, entries int
	failed         bool
}

var (
	errNotARecord     = errors.New("the line is not a record")
	errTooManyEntries = errors.New("the record's lists are too long to read whole")
)

func decode(line []byte, r *Record) error {
	d := decoder{line: line, text: string(line)}
	for more := d.open('{', '}'); more; more = d.next('}') {
		d.decodeField(d.key(), r)
	}
	d.peek()
	switch {
	case d.entries > maxEntries:
		return errTooManyEntries
	case d.failed || d.at < len(line):
		return errNotARecord
	}
	return nil
}

func (d *decoder) decodeField(key string, r *Record) {
	if d.peek() == 'n' {
		d.literal("null")
		return
	}
	switch key {
	case "version":
		r.Version = d.int()
	case "time":
		d.check(r.Time.UnmarshalJSON(d.rawString()) == nil)
	case "event":
		r.Event = d.string()
	case "namespace":
		r.Namespace = d.string()
	case "id":
		r.ID = d.string()
	case "profile":
		r.Profile = d.string()
	case "backend":
		r.Backend = d.string()
	case "pod":
		r.Pod = d.string()
	case "exec_id":
		r.ExecID = d.string()
	case "request":
		r.Request = d.string()
	case "program":
		r.Program = d.string()
	case "policy":
		r.Policy = d.string()
	case "rule":
		r.Rule = d.string()
	case "traits":
		r.Traits = d.strings()
	case "egress":
		r.Egress = d.string()
	case "passed_over":
		r.PassedOver = d.passedOver()
	case "violations":
		r.Violations = d.violations()
	case "waived":
		r.Waived = d.violations()
	case "changes":
		r.Changes = d.strings()
	case "action":
		r.Action = d.string()
	case "protocol":
		r.Protocol = d.string()
	case "name":
		r.Name = d.string()
	case "address":
		d.check(r.Address.UnmarshalText([]byte(d.string())) == nil)
	case "port":
		r.Port = uint16(d.uint(math.MaxUint16)) //nolint:gosec // uint has checked the range.
	case "allow":
		r.Allow = d.strings()
	case "detail":
		r.Detail = d.string()
	case "dropped":
		r.Dropped = d.int()
	case "pid":
		r.process().Pid = d.int()
	case "parent":
		r.process().Parent = d.int()
	case "uid":
		r.process().UID = uint32(d.uint(math.MaxUint32)) //nolint:gosec // uint has checked the range.
	case "args":
		r.Args = d.strings()
	case "cwd":
		r.Cwd = d.string()
	case "path":
		r.Path = d.string()
	case "resolved":
		r.Resolved = d.string()
	case "peak_memory":
		r.PeakMemory = d.uint(math.MaxUint64)
	case "cpu_seconds":
		seconds, err := strconv.ParseFloat(d.number(), 64)
		d.check(err == nil)
		r.CPUSeconds = seconds
	case "exit_code":
		r.ExitCode = new(d.int())
	case "reason":
		r.Reason = d.string()
	case "missed":
		r.Missed = d.int()
	case "truncated":
		r.Truncated = d.bool()
	case "omitted":
		r.Omitted = d.int()
	default:
		d.skip() // a field of a later release
	}
}

func (r *Record) process() *Process {
	if r.Process == nil {
		r.Process = &Process{}
	}
	return r.Process
}

func (d *decoder) strings() []string {
	list := make([]string, 0, 4)
	for more := d.open('[', ']'); more; more = d.next(']') {
		text := d.string()
		if d.keepEntry() {
			list = append(list, text)
		}
	}
	return list
}

func (d *decoder) violations() []policy.Violation {
	list := []policy.Violation{}
	for more := d.open('[', ']'); more; more = d.next(']') {
		check, message := d.pair("check", "message")
		if d.keepEntry() {
			list = append(list, policy.Violation{Check: check, Message: message})
		}
	}
	return list
}

func (d *decoder) passedOver() []policy.PassedOver {
	list := []policy.PassedOver{}
	for more := d.open('[', ']'); more; more = d.next(']') {
		backend, reason := d.pair("backend", "reason")
		if d.keepEntry() {
			list = append(list, policy.PassedOver{Backend: backend, Reason: reason})
		}
	}
	return list
}

func (d *decoder) keepEntry() bool {
	d.entries++
	d.check(d.entries <= maxEntries)
	return !d.failed
}

// pair reads an object, and returns two of its strings.
func (d *decoder) pair(firstKey, secondKey string) (first, second string) {
	for more := d.open('{', '}'); more; more = d.next('}') {
		switch d.key() {
		case firstKey:
			first = d.string()
		case secondKey:
			second = d.string()
		default:
			d.skip()
		}
	}
	return first, second
}
