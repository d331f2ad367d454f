// Package mcp finds the tools in the messages of the Model Context Protocol's HTTP transports, and removes tools from lists.
//
// A request is forwarded as the client wrote it. So Parse refuses whatever another JSON parser could read differently.
package mcp

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// MaxRequestSize is the default limit of the official SDKs' servers.
	MaxRequestSize = 4 << 20
	maxBatchLength = 256

	// CallMethod calls a tool.
	CallMethod = "tools/call"
	listMethod = "tools/list"
)

// Request is the body of one HTTP request: a JSON-RPC message, or a batch of them.
type Request struct {
	// Tools has the tool of each call.
	Tools []string
	// ListsTools is whether the response can have a list of tools.
	ListsTools bool

	// ids has the IDs of the messages that expect a response.
	ids     []jsontext.Value
	isBatch bool
}

// Parse reads a request. An error completes a sentence that starts with the request, and has none of its text. The Request
// is of use for Refusal even then.
func Parse(body []byte) (Request, error) {
	var r Request
	value := jsontext.Value(body)
	switch {
	case !utf8.Valid(body):
		return r, errors.New("is not UTF-8")
	case !value.IsValid(lenient):
		return r, errors.New("is not one JSON value")
	}

	messages := []jsontext.Value{value}
	if value.Kind() == '[' {
		r.isBatch = true
		var fits bool
		messages, fits = decodeArray(value, maxBatchLength)
		if !fits {
			return r, fmt.Errorf("is a batch of more than %d messages", maxBatchLength)
		}
	}

	// Every message is read, so that each gets its error.
	var firstErr error
	for _, message := range messages {
		if err := r.addMessage(message); firstErr == nil {
			firstErr = err
		}
	}
	return r, firstErr
}

func (r *Request) addMessage(value jsontext.Value) error {
	message, err := decodeObject(value)
	if id := message["id"]; message["method"] != nil && (id.Kind() == '"' || id.Kind() == '0') {
		r.ids = append(r.ids, id.Clone()) // A slice would keep the whole body in memory.
	}
	if err != nil {
		return fmt.Errorf("has %w", err)
	}
	if err := message.checkKeys("method", "params"); err != nil {
		return err
	}
	if message["method"] == nil {
		return nil // It is a response to the server, or not JSON-RPC, as in OAuth's client registration.
	}

	method, ok := decodeString(message["method"])
	if !ok || !isPlainASCII(method) {
		return errors.New("has a method that is not a plain ASCII string")
	}
	switch strings.ToLower(method) {
	case listMethod:
		r.ListsTools = true
	case CallMethod:
		return r.addCall(message["params"])
	}
	return nil
}

func (r *Request) addCall(value jsontext.Value) error {
	params, err := decodeObject(value)
	if err != nil {
		return fmt.Errorf("has %w", err)
	}
	if err := params.checkKeys("name"); err != nil {
		return err
	}
	name, ok := decodeString(params["name"])
	if !ok || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) || r == utf8.RuneError }) {
		return errors.New("has a call whose tool is not a printable string")
	}
	r.Tools = append(r.Tools, name)
	return nil
}

// checkKeys refuses a key that a lenient parser could take for one of the given ones. Go's encoding/json, for one, ignores
// case, even that of letters outside ASCII.
func (o object) checkKeys(keys ...string) error {
	for key := range o {
		if !isPlainASCII(key) {
			return errors.New("has a key that is not plain ASCII")
		}
		folded := strings.NewReplacer("_", "", "-", "").Replace(strings.ToLower(key))
		if folded != key && slices.Contains(keys, folded) {
			return fmt.Errorf("has another spelling of the key %s", folded)
		}
	}
	return nil
}

func isPlainASCII(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' })
}

// The codes of JSON-RPC errors. MCP uses InvalidParams for a tool that the server does not have.
const (
	InvalidRequest = -32600
	InvalidParams  = -32602
)

type errorResponse struct {
	Version string         `json:"jsonrpc"`
	ID      jsontext.Value `json:"id"`
	Error   errorDetail    `json:"error"`
}

type errorDetail struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

// Refusal returns a body that answers each message with an error. isAwaited is false if no message has an ID, and the body
// is then one error whose ID is null.
func (r *Request) Refusal(code int, message string) (body []byte, isAwaited bool) {
	response := errorResponse{Version: "2.0", ID: jsontext.Value("null"), Error: errorDetail{Code: code, Message: message}}
	var responses []errorResponse
	for _, response.ID = range r.ids {
		responses = append(responses, response)
	}

	// The IDs are valid JSON, so encoding cannot fail.
	if r.isBatch && len(responses) > 0 {
		body, _ = json.Marshal(responses, lenient)
	} else {
		body, _ = json.Marshal(response, lenient)
	}
	return body, len(responses) > 0
}
