package policy

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Messages quote values that a workload's author chose. These functions make them short and safe to display.

// safeLine formats one short line that is safe to show.
func safeLine(format string, args ...any) string {
	for i, arg := range args {
		switch arg := arg.(type) {
		case string:
			args[i] = shorten(arg)
		case error:
			args[i] = shorten(arg.Error())
		}
	}
	return oneLine(fmt.Sprintf(format, args...))
}

// shorten keeps a hostile value from burying the fix that follows it.
func shorten(s string) string {
	const keep = 600
	if len(s) <= keep {
		return s
	}
	return s[:keep/2] + "..." + s[len(s)-keep/2:]
}

// oneLine makes text safe for a terminal, a log line and nerdctl, which
// escapes double quotes.
func oneLine(s string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == '"':
			return '\''
		case r == utf8.RuneError || !unicode.IsPrint(r):
			return '?'
		}
		return r
	}, s)
}

// shortList joins the first few values with commas, and counts the rest.
func shortList(values []string) string {
	const maxListed = 6
	if more := len(values) - maxListed; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(values[:maxListed], ", "), more)
	}
	return strings.Join(values, ", ")
}
