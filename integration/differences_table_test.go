package integration

import (
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const differencesPage = "../docs/differences.md"

// difference is a row of the table in docs/differences.md.
type difference struct {
	// where is the text that names the backends, such as "gVisor in a pod, Firecracker".
	where string
	// probes are patterns for the names of the probes that differ.
	probes []string
	// settings, annotations and alternatives are what the workaround names: lines of a profile, annotations of the
	// container, and probes that do the same job in another way.
	settings, annotations, alternatives []string
}

var (
	codeSpan       = regexp.MustCompile("`([^`]+)`")
	profileSetting = regexp.MustCompile(`^[a-z_.]+ = `)
	runscFlag      = regexp.MustCompile(`^dev\.gvisor\.flag\.[a-z-]+=`)
	probeName      = regexp.MustCompile(`^[a-z]+/[a-z-]+$`)
)

// backendTitles are the backends' names in the table. The tests' external backend runs runc.
var backendTitles = map[string]string{"runc": "runc", "external": "runc", "gvisor": "gVisor", "firecracker": "Firecracker"}

func readDifferences(t *testing.T) (rows []difference) {
	const header = "| Backend | Difference | Workaround | Probes |\n|---|---|---|---|\n"
	_, table, found := strings.Cut(readFile(differencesPage), header)
	require.True(t, found, "%s has no table", differencesPage)
	table, _, _ = strings.Cut(table, "\n\n")
	for line := range strings.Lines(table) {
		cells := strings.Split(strings.Trim(line, "| \n"), " | ")
		require.Len(t, cells, 4, line)
		require.Regexp(t, `^((runc|gVisor|Firecracker)( alone| in a pod)?(, |$))+$`, cells[0])
		row := difference{where: cells[0], probes: codeSpans(cells[3])}
		require.NotEmpty(t, row.probes, line)
		for _, code := range codeSpans(cells[2]) {
			switch {
			case profileSetting.MatchString(code):
				row.settings = append(row.settings, code)
			case runscFlag.MatchString(code):
				row.annotations = append(row.annotations, code)
			case probeName.MatchString(code):
				row.alternatives = append(row.alternatives, code)
			}
		}
		rows = append(rows, row)
	}
	return rows
}

func codeSpans(text string) (spans []string) {
	for _, match := range codeSpan.FindAllStringSubmatch(text, -1) {
		spans = append(spans, match[1])
	}
	return spans
}

// appliesTo reports whether the row is about a backend in a placement, which is "alone" or "in a pod".
func (d difference) appliesTo(backend, placement string) bool {
	places := strings.Split(d.where, ", ")
	return slices.Contains(places, backendTitles[backend]) || slices.Contains(places, backendTitles[backend]+" "+placement)
}

func (d difference) covers(probe string) bool {
	return slices.ContainsFunc(d.probes, func(pattern string) bool { return must(path.Match(pattern, probe)) })
}
