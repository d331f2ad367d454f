package mcp

import (
	"bufio"
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"io"
	"slices"
)

// MaxResponseSize bounds a response, or one event of a stream, that must be read whole because it may list tools.
const MaxResponseSize = 16 << 20

// maxListLength is the most tools that are filtered. A longer list passes as it is, and its tools still cannot be called.
const maxListLength = 1 << 16

// ErrResponseTooLarge is the error for more than MaxResponseSize.
var ErrResponseTooLarge = fmt.Errorf("the MCP server sent a message of more than %d MiB", MaxResponseSize>>20)

// FilterTools returns a server's message, or batch, with only the allowed tools in each list. changed is false if the message
// is returned as it is.
//
// A list is known by its shape and not by its ID, since a client can collect a response on another stream than it asked on.
func FilterTools(message []byte, allows func(tool string) bool) (filtered []byte, changed bool) {
	if !jsontext.Value(message).IsValid(lenient) {
		return message, false
	}
	if jsontext.Value(message).Kind() != '[' {
		return filterResponse(message, allows)
	}

	batch, _ := decodeArray(message, maxBatchLength)
	for i, response := range batch {
		var changedOne bool
		batch[i], changedOne = filterResponse(response, allows)
		changed = changed || changedOne
	}
	if !changed {
		return message, false
	}
	return encode(batch), true
}

func filterResponse(value jsontext.Value, allows func(string) bool) (filtered jsontext.Value, changed bool) {
	response, _ := decodeObject(value)
	result, _ := decodeObject(response["result"])
	tools, _ := decodeArray(result["tools"], maxListLength)

	count := len(tools)
	tools = slices.DeleteFunc(tools, func(value jsontext.Value) bool {
		tool, _ := decodeObject(value)
		name, ok := decodeString(tool["name"])
		return !ok || !allows(name)
	})
	if len(tools) == count {
		return value, false
	}
	result["tools"] = encode(tools)
	response["result"] = encode(result)
	return encode(response), true
}

// EventFilter applies FilterTools to each event of a text/event-stream.
type EventFilter struct {
	in     *bufio.Reader
	allows func(tool string) bool
	// afterCR is whether the last line ended with a carriage return, which a line feed may still belong to.
	afterCR bool
	started bool
}

// NewEventFilter returns a filter that reads from a stream.
func NewEventFilter(stream io.Reader, allows func(tool string) bool) *EventFilter {
	return &EventFilter{in: bufio.NewReader(stream), allows: allows}
}

// Next returns the next part of the stream, as soon as a client could use it. That is a line before an event's data, such as
// a keep-alive comment, or else the rest of an event. Lines end with a line feed, whatever the server used.
func (f *EventFilter) Next() ([]byte, error) {
	var original, otherFields, data []byte
	for {
		line, err := f.readLine(MaxResponseSize - len(original))
		if err != nil {
			return nil, err // A client discards an event that is not complete.
		}
		original = append(original, line...)

		value, isData := bytes.CutPrefix(line, []byte("data:"))
		switch {
		case isData:
			data = append(data, value...)
		case data == nil:
			return line, nil
		case len(line) > 1:
			otherFields = append(otherFields, line...)
		default:
			if filtered, changed := FilterTools(data, f.allows); changed {
				return fmt.Appendf(otherFields, "data: %s\n\n", filtered), nil
			}
			return original, nil
		}
	}
}

func (f *EventFilter) readLine(limit int) ([]byte, error) {
	var line []byte
	for len(line) < limit {
		b, err := f.in.ReadByte()
		if err != nil {
			return nil, err
		}
		completesCRLF := f.afterCR && b == '\n'
		f.afterCR = b == '\r'

		switch {
		case completesCRLF:
		case b != '\r' && b != '\n':
			line = append(line, b)
		case f.started:
			return append(line, '\n'), nil
		default:
			f.started = true
			return append(bytes.TrimPrefix(line, []byte("\ufeff")), '\n'), nil
		}
	}
	return nil, ErrResponseTooLarge
}
