package audit

import (
	"errors"
	"math"
	"strconv"
	"strings"
	"time"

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
	// These are kept from line to line. secondText is the latest time as far as its fraction, and second its value.
	last       container
	secondText string
	second     time.Time
}

// container has the fields that are the same in all of a container's records, and half of a typical one.
type container struct {
	// text is how they were written, from the namespace's value on.
	text                            string
	namespace, id, profile, backend string
}

var (
	errNotARecord     = errors.New("the line is not a record")
	errTooManyEntries = errors.New("the record's lists are too long to read whole")
)

func (d *decoder) decode(line []byte, r *Record) error {
	d.line, d.text = line, string(line)
	d.at, d.depth, d.entries, d.failed = 0, 0, 0, false
	more := d.open('{', '}')
	if more && d.takeText(`"version":1,"time":"`) { // as a shim writes it
		d.at--
		r.Version, r.Time = 1, d.time()
		more = d.next('}')
	}
	for ; more; more = d.next('}') {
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
		r.Time = d.time()
	case "event":
		r.Event = d.string()
	case "namespace":
		d.container(r)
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

// time parses only the fraction of a time that is in the same second as the one before.
func (d *decoder) time() (t time.Time) {
	start := d.at
	if d.secondText != "" && d.takeText(d.secondText) {
		nanoseconds, unit := time.Duration(0), time.Second
		for ; unit > 1 && d.at < len(d.line) && d.line[d.at]-'0' <= 9; d.at++ {
			unit /= 10
			nanoseconds += unit * time.Duration(d.line[d.at]-'0')
		}
		if unit < time.Second && d.takeText(`Z"`) {
			return d.second.Add(nanoseconds)
		}
		d.at = start
	}
	text := d.rawString()
	d.check(t.UnmarshalJSON(text) == nil)
	const fractionAt = len(`"2006-01-02T15:04:05.`)
	if !d.failed && len(text) > fractionAt && text[fractionAt-1] == '.' && strings.HasSuffix(d.text[:d.at], `Z"`) {
		d.secondText, d.second = string(text[:fractionAt]), t.Truncate(time.Second)
	}
	return t
}

// container reads the namespace, and the fields that a shim writes after it if they follow.
func (d *decoder) container(r *Record) {
	last := &d.last
	if last.text != "" && d.takeText(last.text) {
		r.Namespace, r.ID, r.Profile, r.Backend = last.namespace, last.id, last.profile, last.backend
		return
	}
	start := d.at
	r.Namespace = d.string()
	if !d.stringAfter(`,"id":`, &r.ID) || !d.stringAfter(`,"profile":`, &r.Profile) || !d.stringAfter(`,"backend":`, &r.Backend) {
		return
	}
	if len(d.line) < MaxRecord { // or it would keep a huge line in memory
		*last = container{d.text[start:d.at], r.Namespace, r.ID, r.Profile, r.Backend}
	}
}

// stringAfter reads key and a string if exactly those come next.
func (d *decoder) stringAfter(key string, value *string) bool {
	end := d.at + len(key)
	if end >= len(d.line) || d.line[end] != '"' || !d.takeText(key) {
		return false
	}
	*value = d.string()
	return !d.failed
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
