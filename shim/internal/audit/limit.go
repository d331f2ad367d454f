package audit

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// MaxRecord is the most bytes that a record takes in the log, with its newline.
const MaxRecord = 64 << 10

// cut is how many bytes of each text, and how many entries of each list, a record keeps.
type cut struct{ text, entries int }

// cuts are tried in order until a record fits. The last fits any record, even if JSON takes six bytes for
// each of its bytes, and still keeps an ID whole: containerd's have at most 76.
var cuts = []cut{{4096, 256}, {1024, 64}, {256, 64}, {80, 64}, {80, 8}}

func (r *Record) marshalWithinLimit() ([]byte, error) {
	fitted := r
	for i := 0; ; i++ {
		line, err := json.Marshal(fitted)
		if err != nil {
			return nil, err
		}
		line = EscapeJSON(line)
		if len(line) < MaxRecord {
			return line, nil
		}
		if i == len(cuts) {
			return nil, fmt.Errorf("the record is over the limit of %d bytes", MaxRecord)
		}
		fitted = r.cutTo(cuts[i])
	}
}

// Abridged returns a copy with no long text or list, for showing a record that an earlier release wrote.
func (r *Record) Abridged() *Record { return r.cutTo(cuts[0]) }

// cutTo returns a copy, and leaves the record's own lists as they are.
func (r *Record) cutTo(c cut) *Record {
	short := *r
	cutText := func(text string) string {
		if len(text) <= c.text {
			return text
		}
		short.Truncated = true
		return strings.ToValidUTF8(text[:c.text], "") + "..."
	}
	for _, text := range []*string{
		&short.Event, &short.Namespace, &short.ID, &short.Profile, &short.Backend, &short.Pod, &short.ExecID,
		&short.Request, &short.Program, &short.Policy, &short.Rule, &short.Egress, &short.Action, &short.Protocol,
		&short.Name, &short.Detail, &short.Cwd, &short.Path, &short.Resolved, &short.Reason,
	} {
		*text = cutText(*text)
	}
	for _, list := range []*[]string{&short.Traits, &short.Changes, &short.Allow, &short.Args} {
		*list = cutList(*list, c.entries, &short.Omitted, cutText)
	}
	for _, list := range []*[]policy.Violation{&short.Violations, &short.Waived} {
		if len(*list) > c.entries {
			*list = eachCheckFirst(*list)
		}
		*list = cutList(*list, c.entries, &short.Omitted, func(v policy.Violation) policy.Violation {
			return policy.Violation{Check: cutText(v.Check), Message: cutText(v.Message)}
		})
	}
	short.PassedOver = cutList(short.PassedOver, c.entries, &short.Omitted, func(p policy.PassedOver) policy.PassedOver {
		return policy.PassedOver{Backend: cutText(p.Backend), Reason: cutText(p.Reason)}
	})
	short.Truncated = short.Truncated || short.Omitted > 0
	return &short
}

func cutList[T any](list []T, entries int, omitted *int, cutEntry func(T) T) (kept []T) {
	for _, entry := range list[:min(len(list), entries)] {
		kept = append(kept, cutEntry(entry))
	}
	*omitted += len(list) - len(kept)
	return kept
}

// eachCheckFirst puts one violation of each check in front, so that many of one kind cannot push another out.
func eachCheckFirst(all []policy.Violation) []policy.Violation {
	var firsts []policy.Violation
	repeats := make([]policy.Violation, 0, len(all))
	seen := map[string]bool{}
	for _, v := range all {
		if seen[v.Check] {
			repeats = append(repeats, v)
		} else {
			firsts = append(firsts, v)
		}
		seen[v.Check] = true
	}
	return append(firsts, repeats...)
}
