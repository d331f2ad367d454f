// Package tomltree reads TOML into a tree in which every value knows its line,
// so that an invalid value can be reported with its line, as a syntax error is.
package tomltree

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/pelletier/go-toml/v2/unstable"
)

// Kind is the type of a Node.
type Kind int

// The kinds of Node. Dates are read as strings.
const (
	Table Kind = iota
	List
	String
	Number
	Bool
)

// Node is one TOML value.
type Node struct {
	Kind Kind
	// Key is the node's name in its table. A list's items have the list's.
	Key  string
	Line int
	// Text is the value of a string, number or boolean.
	Text string
	// Children are a table's fields or a list's items, in the order written.
	Children []*Node

	fields map[string]*Node
	depth  int
	// defined is whether a header or a value set the node. Being a prefix of a dotted key does not count.
	defined bool
}

// Error is a syntax error.
type Error struct {
	Line    int
	Message string
}

func (e *Error) Error() string { return fmt.Sprintf("line %d: %s", e.Line, e.Message) }

// maxDepth bounds how deeply keys can nest. The parser has a bound of its own for lists.
const maxDepth = 64

type builder struct {
	parser unstable.Parser
	// Nodes arrive in file order, so counting resumes from the last one.
	offset, line int
}

// Parse returns the document's root table.
func Parse(data []byte) (*Node, *Error) {
	data, err := decode(data)
	if err != nil {
		return nil, &Error{Line: 1, Message: fmt.Sprintf("the file cannot be decoded (%v); save it as UTF-8", err)}
	}
	b := builder{line: 1}
	b.parser.Reset(data)
	root := &Node{Line: 1}
	current := root
	for b.parser.NextExpression() {
		var err *Error
		if expr := b.parser.Expression(); expr.Kind == unstable.KeyValue {
			err = b.keyValue(current, expr)
		} else {
			current, err = b.header(root, expr)
		}
		if err != nil {
			return nil, err
		}
	}
	if err := b.parser.Error(); err != nil {
		return nil, b.syntaxError(err)
	}
	return root, nil
}

func (b *builder) lineAt(offset int) int {
	if offset > b.offset {
		b.line += bytes.Count(b.parser.Data()[b.offset:offset], []byte{'\n'})
		b.offset = offset
	}
	return b.line
}

func (b *builder) syntaxError(err error) *Error {
	data := b.parser.Data()
	offset := len(data)
	if perr, ok := errors.AsType[*unstable.ParserError](err); ok && len(perr.Highlight) > 0 {
		// Highlight is a subslice of data, so the difference of their capacities is its offset.
		offset = min(offset, max(0, cap(data)-cap(perr.Highlight)))
	}
	start := bytes.LastIndexByte(data[:offset], '\n') + 1
	text, _, _ := bytes.Cut(data[start:], []byte{'\n'})
	return &Error{Line: b.lineAt(offset), Message: err.Error() + "; " + syntaxHint(text)}
}

// syntaxHint suggests a fix for a line that has a syntax error.
func syntaxHint(line []byte) string {
	_, value, assigns := bytes.Cut(line, []byte{'='})
	switch {
	case bytes.ContainsAny(line, "\x00\ufffd"):
		// U+FFFD also matches invalid UTF-8. NUL bytes come from UTF-32, or from UTF-16 with no byte order mark.
		return "the file is in another encoding, or is cut short; save it as UTF-8"
	case bytes.HasPrefix(bytes.TrimSpace(line), []byte("```")):
		return "remove the Markdown code fence"
	case bytes.ContainsAny(line, "“”‘’"):
		return "replace the curly quotes with straight ones"
	case bytes.ContainsAny(line, "\u00a0\u200b\ufeff"):
		return "retype the line, which contains an invisible character"
	case assigns && !bytes.ContainsAny(value, `"'`):
		return "put quotes around a value that is text, such as '2GiB'"
	case !assigns && bytes.ContainsRune(line, ':'):
		return "a policy is TOML: write key = value"
	}
	return "check the quotes, commas and brackets on this line and the one before"
}

// walk follows a dotted key from table, making the nodes that it names.
func (b *builder) walk(table *Node, key unstable.Iterator) (*Node, *Error) {
	node := table
	for key.Next() {
		name := string(key.Node().Data)
		line := b.lineAt(int(key.Node().Raw.Offset))
		if node.Kind == List && !node.defined {
			node = node.Children[len(node.Children)-1]
		}
		if node.Kind != Table {
			return nil, duplicateKey(node, line)
		}
		child := node.fields[name]
		if child == nil {
			if node.depth == maxDepth {
				message := fmt.Sprintf("keys nest more than %d deep; put quotes around a key that contains dots", maxDepth)
				return nil, &Error{Line: line, Message: message}
			}
			child = &Node{Key: name, Line: line, depth: node.depth + 1}
			if node.fields == nil {
				node.fields = map[string]*Node{}
			}
			node.fields[name] = child
			node.Children = append(node.Children, child)
		}
		node = child
	}
	return node, nil
}

func duplicateKey(n *Node, line int) *Error {
	return &Error{Line: line, Message: fmt.Sprintf("%s is already set on line %d; keep one of them", n.Key, n.Line)}
}

// header applies a [table] or [[list]] line, and returns the table that the following keys belong to.
func (b *builder) header(root *Node, expr *unstable.Node) (*Node, *Error) {
	node, err := b.walk(root, expr.Key())
	if err != nil {
		return nil, err
	}
	switch {
	case node.defined:
	case expr.Kind == unstable.Table && node.Kind == Table:
		node.defined = true
		return node, nil
	case expr.Kind == unstable.ArrayTable && (node.Kind == List || len(node.Children) == 0):
		item := &Node{Key: node.Key, Line: b.line, depth: node.depth}
		node.Kind = List
		node.Children = append(node.Children, item)
		return item, nil
	}
	return nil, duplicateKey(node, b.line)
}

func (b *builder) keyValue(table *Node, expr *unstable.Node) *Error {
	node, err := b.walk(table, expr.Key())
	if err != nil {
		return err
	}
	if node.defined || len(node.Children) > 0 {
		return duplicateKey(node, b.line)
	}
	return b.value(node, expr.Value())
}

func (b *builder) value(node *Node, v *unstable.Node) *Error {
	node.defined = true
	switch v.Kind {
	case unstable.InlineTable:
		for it := v.Children(); it.Next(); {
			if err := b.keyValue(node, it.Node()); err != nil {
				return err
			}
		}
	case unstable.Array:
		node.Kind = List
		for it := v.Children(); it.Next(); {
			item := &Node{Key: node.Key, Line: b.lineAt(int(it.Node().Raw.Offset)), depth: node.depth}
			node.Children = append(node.Children, item)
			if err := b.value(item, it.Node()); err != nil {
				return err
			}
		}
	case unstable.Integer, unstable.Float:
		node.Kind, node.Text = Number, string(bytes.ReplaceAll(v.Data, []byte{'_'}, nil))
	case unstable.Bool:
		node.Kind, node.Text = Bool, string(v.Data)
	default:
		node.Kind, node.Text = String, string(v.Data)
	}
	return nil
}
