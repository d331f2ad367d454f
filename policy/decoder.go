package policy

import (
	"iter"
	"regexp"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy/internal/suggest"
	"github.com/bulkhead-runtime/bulkhead/policy/internal/tomltree"
)

type node = tomltree.Node

// decoder reads typed values from a TOML tree. It carries on after a problem,
// so that one run reports them all. A nil node is an absent key.
type decoder struct {
	policy   *Policy
	problems []Problem
	// patterns has the regular expressions that have been compiled so far, and patternCost is their total size.
	patterns    map[string]*regexp.Regexp
	patternCost int
}

const (
	maxProblems = 100
	// maxValueSize bounds each value, in bytes.
	maxValueSize = 16 << 10
)

// stopped reports whether the decoder has all the problems that it reports. It then reads no further list or
// table, because finding the fix for each problem is what takes time.
func (d *decoder) stopped() bool { return len(d.problems) >= maxProblems }

func (d *decoder) fail(n *node, format string, args ...any) {
	if !d.stopped() {
		d.problems = append(d.problems, Problem{n.Line, safeLine(format, args...)})
	}
}

// requireTable reports whether n is a table, and records a problem if it is not.
func (d *decoder) requireTable(n *node) bool {
	if n.Kind != tomltree.Table {
		d.fail(n, "%s is a table; write %[1]s.KEY = VALUE", n.Key)
	}
	return n.Kind == tomltree.Table
}

// foldKey returns a key as it is compared: case and surrounding spaces do not count.
func foldKey(key string) string { return strings.ToLower(strings.TrimSpace(key)) }

// named yields a table's fields by their lower-case names.
func (d *decoder) named(table *node) iter.Seq2[string, *node] {
	return func(yield func(string, *node) bool) {
		if table == nil || !d.requireTable(table) {
			return
		}
		lines := make(map[string]int, len(table.Children))
		for _, n := range table.Children {
			if d.stopped() {
				return
			}
			name := foldKey(n.Key)
			if line, seen := lines[name]; seen {
				d.fail(n, "%s is already set on line %d; keep one of them", n.Key, line)
				continue
			}
			lines[name] = n.Line
			if !yield(name, n) {
				return
			}
		}
	}
}

// fields returns a table's fields, which must be among known.
func (d *decoder) fields(table *node, known ...string) map[string]*node {
	if table == nil {
		return nil
	}
	found := make(map[string]*node, len(table.Children))
	for name, n := range d.named(table) {
		switch {
		case slices.Contains(known, name):
			found[name] = n
		case table.Key != "" && (name == "version" || name == "default_profile" || name == "audit"):
			d.fail(n, "%s is inside the table %s; move it above the first [header]", n.Key, table.Key)
		default:
			d.fail(n, "unknown key %s; %s", n.Key, suggest.Fix(name, known))
		}
	}
	return found
}

func (d *decoder) text(n *node) string {
	if n.Kind == tomltree.Table || n.Kind == tomltree.List {
		d.fail(n, "%s takes a single value here, not a list or a table", n.Key)
	}
	if len(n.Text) > maxValueSize {
		d.fail(n, "%s has a value of %d bytes and the limit is %d; shorten it", n.Key, len(n.Text), maxValueSize)
		return strings.TrimSpace(n.Text[:maxValueSize])
	}
	return strings.TrimSpace(n.Text)
}

// choice returns the index of n's value in options. The first is the default.
func (d *decoder) choice(n *node, options ...string) int {
	if n == nil {
		return 0
	}
	word := strings.ToLower(d.text(n))
	i := slices.Index(options, word)
	if i < 0 {
		d.fail(n, "unknown value %s for %s; %s", n.Text, n.Key, suggest.Fix(word, options))
		return 0
	}
	return i
}

// words returns the distinct values of a list, which must be among known.
func (d *decoder) words(n *node, known []string) []string {
	var words []string
	for _, item := range items(n) {
		if d.stopped() {
			break
		}
		before := len(d.problems)
		word := known[d.choice(item, known...)]
		if len(d.problems) == before && !slices.Contains(words, word) {
			words = append(words, word)
		}
	}
	return words
}

func (d *decoder) path(n *node) string { return parseOne(d, n, parsePath) }

// items returns a list's items. A single value counts as a list of one.
func items(n *node) []*node {
	switch {
	case n == nil:
		return nil
	case n.Kind == tomltree.List:
		return n.Children
	}
	return []*node{n}
}

// parseOne returns the parsed value of n, or the zero value if the key is absent. It records a failure as a problem.
func parseOne[T any](d *decoder, n *node, parse func(string) (T, error)) (value T) {
	if n == nil {
		return value
	}
	text := d.text(n)
	if d.stopped() || len(n.Text) > maxValueSize {
		return value
	}
	value, err := parse(text)
	if err != nil {
		d.fail(n, "%s: %s %v", n.Key, n.Text, err)
	}
	return value
}

// parseEach is parseOne for each item of a list.
func parseEach[T any](d *decoder, n *node, parse func(string) (T, error)) (values []T) {
	for _, item := range items(n) {
		values = append(values, parseOne(d, item, parse))
	}
	return values
}

// parseAllowList is parseEach for a list that allows nothing when it is empty, and anything when it is absent. It returns
// nil only for the latter.
func parseAllowList[T any](d *decoder, n *node, parse func(string) (T, error)) []T {
	values := parseEach(d, n, parse)
	if n != nil && values == nil {
		return []T{}
	}
	return values
}
