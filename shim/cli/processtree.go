package cli

import (
	"cmp"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// pidsPerGeneration is how many of a run's most recent processes are sure to be recognized as parents.
const pidsPerGeneration = 4096

// processNode is a command line, with the command lines that it started. Equal siblings share one node.
type processNode struct {
	countedLine
	children []*processNode
}

// processTree arranges the exec events of one run by parent. It keeps the first maxSectionEntries distinct command
// lines, and counts the rest.
type processTree struct {
	root  processNode
	nodes int
	// omitted is the node of every process that found the tree full.
	omitted processNode
	// recent and older map a PID to the node of its latest exec. They are two generations of a bounded cache: when
	// recent is full it replaces older, and a PID that is found in older is copied back to recent.
	recent, older map[int]*processNode
}

// add records an exec event, and returns how many bytes the tree has grown by.
func (t *processTree) add(r *audit.Record, fingerprint uint64) int {
	pidsBefore := len(t.recent) + len(t.older)

	// A process that calls execve again is shown under its previous program.
	parent := t.lookUp(r.Pid)
	if parent == nil {
		parent = cmp.Or(t.lookUp(r.Parent), &t.root)
	}

	grown := 0
	node := &t.omitted
	i := slices.IndexFunc(parent.children, func(n *processNode) bool { return n.fingerprint == fingerprint })
	if i >= 0 {
		node = parent.children[i]
	} else if t.nodes < maxSectionEntries {
		node = &processNode{countedLine: countedLine{fingerprint: fingerprint, text: strings.Clone(commandLine(r))}}
		parent.children = append(parent.children, node)
		t.nodes++
		grown = len(node.text) + lineOverhead
	}
	node.count++
	t.remember(r.Pid, node)

	newPids := len(t.recent) + len(t.older) - pidsBefore
	return grown + newPids*pidOverhead
}

func (t *processTree) lookUp(pid int) *processNode {
	if node := t.recent[pid]; node != nil {
		return node
	}
	node := t.older[pid]
	if node != nil {
		t.remember(pid, node)
	}
	return node
}

func (t *processTree) remember(pid int, node *processNode) {
	if len(t.recent) == pidsPerGeneration {
		t.recent, t.older = t.older, t.recent
		clear(t.recent)
	}
	if t.recent == nil {
		t.recent = map[int]*processNode{}
	}
	t.recent[pid] = node
}

// section returns the tree as lines that are indented by depth.
func (t *processTree) section() section {
	return section{lines: t.root.appendDescendants(nil, 0), omitted: t.omitted.count}
}

func (n *processNode) appendDescendants(lines []countedLine, depth int) []countedLine {
	for _, child := range n.children {
		lines = append(lines, countedLine{text: strings.Repeat("  ", depth) + child.text, count: child.count})
		lines = child.appendDescendants(lines, depth+1)
	}
	return lines
}
