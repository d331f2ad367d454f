package cli

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// appendRecord adds the lines that show one record.
func appendRecord(text []byte, r *audit.Record) []byte {
	name := r.Namespace + "/" + shortID(r.ID)
	if r.ExecID != "" {
		name += "/" + shortID(r.ExecID)
	}
	const eventColumn = "         "
	padding := eventColumn[min(len(r.Event), len(eventColumn)):]
	text = r.Time.Local().AppendFormat(text, time.DateTime)
	text = appendLine(text, "  ", r.Event, padding, "  ", name, "  ", summarize(r))

	const indent = "    "
	for _, v := range r.Violations {
		text = appendLine(text, indent, "[", v.Check, "]: ", v.Message)
	}
	if len(r.Traits) > 0 {
		text = appendLine(text, indent, "traits ", strings.Join(r.Traits, ", "))
	}
	if r.Event == audit.Admit {
		for _, p := range r.PassedOver {
			text = appendLine(text, indent, "passed over ", p.Backend, ": ", p.Reason)
		}
	}
	for _, v := range r.Waived {
		text = appendLine(text, indent, "waived [", v.Check, "]: ", v.Message)
	}
	for _, change := range r.Changes {
		text = appendLine(text, indent, change)
	}
	if r.Omitted > 0 {
		text = appendLine(text, indent, "and ", strconv.Itoa(r.Omitted), " more, which did not fit")
	} else if r.Truncated {
		text = appendLine(text, indent, "the rest of this record did not fit")
	}
	if r.Missed > 0 {
		text = appendLine(text, indent, describeMissed(r.Missed))
	}
	return text
}

// appendLine adds a line, of printable characters alone.
func appendLine(text []byte, parts ...string) []byte {
	for _, part := range parts {
		text = append(text, printable(part)...)
	}
	return append(text, '\n')
}

func summarize(r *audit.Record) (summary string) {
	switch {
	case r.ExitCode != nil:
		summary = "code " + strconv.Itoa(*r.ExitCode)
		if r.Reason != "" {
			summary += ", " + r.Reason
		}
	case r.Request == "":
		summary = describeEvent(r)
	default:
		summary = strings.TrimSpace(r.Request + " " + r.Program)
		if r.Request == "create" && r.Profile != "" {
			summary += ": profile " + r.Profile
			if r.Rule != "" {
				summary += " by the rule '" + r.Rule + "'"
			}
			if r.Event == audit.Admit {
				summary += ", on " + r.Backend + " with egress " + r.Egress
			}
		}
	}
	if r.PeakMemory > 0 {
		summary += fmt.Sprintf("; it used at most %s of memory, and %.2f s of CPU", units.BytesSize(float64(r.PeakMemory)), r.CPUSeconds)
	}
	return summary
}

// commandLine quotes each word that could be taken for several.
func commandLine(r *audit.Record) string {
	words := append([]string{r.Program}, r.Args[min(1, len(r.Args)):]...)
	for i, word := range words {
		if word == "" || strings.ContainsAny(word, " '\"") || printable(word) != word {
			words[i] = strconv.Quote(word)
		}
	}
	if line := []rune(strings.Join(words, " ")); len(line) > 160 {
		return string(line[:160]) + "..."
	}
	return strings.Join(words, " ")
}

// describeEvent is for a record of what the workload did.
func describeEvent(r *audit.Record) string {
	switch r.Event {
	case audit.Egress:
		return describeAttempt(r.Attempt)
	case audit.Dropped:
		return describeDropped(r.Dropped)
	}
	text := r.Subject()
	if r.Event == policy.EventExec {
		text = commandLine(r)
	}
	if r.Detail != "" {
		text = strings.TrimPrefix(text+": "+r.Detail, ": ")
	}
	if r.Rule != "" {
		text = fmt.Sprintf("%s, by the rule '%s': %s", r.Action, r.Rule, text)
	}
	return text
}

func describeDropped(events int) string { return fmt.Sprintf("%d events could not be logged", events) }

func describeMissed(records int) string {
	return fmt.Sprintf("%d earlier records could not be written; look for them in containerd's log", records)
}
