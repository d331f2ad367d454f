package admission

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

const maxSpecValues = 300_000

// ErrSpecTooLarge is the error for a spec that has too many bytes, or too many JSON values.
var ErrSpecTooLarge = errors.New(
	"the spec is larger than the limit of 8 MiB or 300,000 values; pass large data in a mount")

// ReadSpec reads a config.json.
func ReadSpec(path string) (*specs.Spec, error) {
	data, _, err := readFile(path, policy.MaxSpecSize)
	if err != nil {
		return nil, err
	}
	return ParseSpec(data)
}

// ParseSpec parses the contents of a config.json.
func ParseSpec(data []byte) (*specs.Spec, error) {
	if len(data) > policy.MaxSpecSize {
		return nil, ErrSpecTooLarge
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	if err := CheckValueCount(data); err != nil {
		return nil, err
	}
	var spec specs.Spec
	if err := json.Unmarshal(data, &spec); err != nil {
		return nil, fmt.Errorf("the spec is not valid (%w); give an OCI config.json", err)
	}
	return &spec, nil
}

// CheckValueCount returns ErrSpecTooLarge for JSON that would take too much memory to decode. For example, the three
// bytes of an empty mount decode to more than a hundred. Syntax errors are left for the decoder to report.
func CheckValueCount(data []byte) error {
	// Every value but the last takes at least two bytes, so a short text needs no counting.
	if len(data) < 2*maxSpecValues {
		return nil
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	// Otherwise a number that overflows a float64 would be an error, and end the count early.
	decoder.UseNumber()
	for count := 0; count <= maxSpecValues; {
		token, err := decoder.Token()
		if err != nil {
			return nil //nolint:nilerr // This is the end of the text, or an error that the decoder reports later.
		}
		rest := bytes.TrimLeft(data[decoder.InputOffset():], " \t\r\n")
		isKey := bytes.HasPrefix(rest, []byte(":"))
		if !isKey && token != json.Delim('}') && token != json.Delim(']') {
			count++
		}
	}
	return ErrSpecTooLarge
}
