package mcp

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"iter"
)

// This file takes valid JSON apart one level at a time. The parts are slices of the original, and their number is bounded, so a
// message takes little more memory than its text.

// maxMembers is far more than a message, its params or a tool has.
const maxMembers = 256

// lenient lets a string have half of a surrogate pair, as JavaScript writes when it cuts a text short. Duplicate keys are looked
// for only where they could hide a call, since that takes memory for each key.
var lenient = json.JoinOptions(jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))

// object is a JSON object whose members are not decoded.
type object map[string]jsontext.Value

// partsOf yields the elements of an array, or the keys and values of an object in turn.
func partsOf(value jsontext.Value) iter.Seq[jsontext.Value] {
	return func(yield func(jsontext.Value) bool) {
		// With a bytes.Buffer, the decoder copies nothing.
		decoder := jsontext.NewDecoder(bytes.NewBuffer(value), lenient)
		_, err := decoder.ReadToken()
		for err == nil {
			var part jsontext.Value
			part, err = decoder.ReadValue()
			end := int(decoder.InputOffset())
			if err != nil || !yield(value[end-len(part):end]) {
				return
			}
		}
	}
}

// decodeObject returns the members that it has read even if it fails. An error completes "has ...".
func decodeObject(value jsontext.Value) (object, error) {
	if value.Kind() != '{' {
		return nil, errors.New("a value that is not an object where one belongs")
	}

	members := object{}
	var key jsontext.Value
	for part := range partsOf(value) {
		if key == nil {
			key = part
			continue
		}
		name, _ := decodeString(key)
		key = nil
		switch {
		case members[name] != nil:
			return members, errors.New("a duplicate key")
		case len(members) == maxMembers:
			return members, fmt.Errorf("an object with more than %d keys", maxMembers)
		}
		members[name] = part
	}
	return members, nil
}

// decodeArray fails for an array of more than limit elements.
func decodeArray(value jsontext.Value, limit int) (elements []jsontext.Value, ok bool) {
	if value.Kind() != '[' {
		return nil, false
	}
	for element := range partsOf(value) {
		if len(elements) == limit {
			return nil, false
		}
		elements = append(elements, element)
	}
	return elements, true
}

func decodeString(value jsontext.Value) (text string, ok bool) {
	if value.Kind() != '"' {
		return "", false
	}
	err := json.Unmarshal(value, &text, lenient)
	return text, err == nil
}

// encode writes one line. Its input has been decoded from valid JSON, so it cannot fail.
func encode[T object | []jsontext.Value](value T) jsontext.Value {
	data, _ := json.Marshal(value, lenient, json.Deterministic(true))
	return data
}
