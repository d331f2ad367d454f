package mcp

import (
	"encoding/json"
	"errors"
	"io"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func call(id, tool string) string {
	return `{"jsonrpc":"2.0","id":` + id + `,"method":"tools/call","params":{"name":"` + tool + `","arguments":{"Name":1}}}`
}

var readable = map[string][]string{
	call("1", "search"): {"search"},
	" [" + call("1", "search") + ",\n" + call(`"b"`, "delete") + "] ":     {"search", "delete"},
	`{"m\u0065thod":"tools\/call","params":{"n\u0061me":"del\u0065te"}}`:  {"delete"},
	`{"method":"Tools/Call","params":{"name":"delete"}}`:                  {"delete"},
	`{"method":"tools/call","params":{"name":"a","arguments":"\ud83d"}}`:  {"a"},
	`{"method":"tools/call","params":{"name":"a","_meta":{"Method":""}}}`: {"a"},
	`{"jsonrpc":"2.0","method":"notifications/initialized"}`:              nil,
	`{"jsonrpc":"2.0","id":1,"result":{}}`:                                nil,
	`{"client_name":"agent","redirect_uris":[]}`:                          nil,
}

var unreadable = map[string]string{
	manyKeys(maxMembers + 1): "more than 256 keys",
	`{"method":"tools/call","params":{"name":"search","name":"delete"}}`:      "duplicate",
	`{"method":"ping","m\u0065thod":"tools/call","params":{"name":"delete"}}`: "duplicate",
	`{"method":"tools/call","params":{"name":"search","Name":"delete"}}`:      "spelling of the key name",
	`{"method":"ping","METHOD":"tools/call","params":{"name":"delete"}}`:      "spelling of the key method",
	`{"method":"tools/call","params":{"name":"a"},"paramſ":{"name":"b"}}`:     "plain ASCII",
	`{"method\u0000":"tools/call","params":{"name":"delete"}}`:                "plain ASCII",
	`{"method":"tools/call\u0000","params":{"name":"delete"}}`:                "plain ASCII",
	`{"method":["tools/call"],"params":{"name":"delete"}}`:                    "plain ASCII",
	`{"method":"tools/call","params":["delete"]}`:                             "not an object",
	`{"method":"tools/call","params":{"name":["delete"]}}`:                    "printable",
	`{"method":"tools/call","params":{"name":"delete\u0000_ok"}}`:             "printable",
	"[[" + call("1", "delete") + "]]":                                         "not an object",
	call("1", "search") + "\n" + call("2", "delete"):                          "one JSON value",
	"\ufeff" + call("1", "delete"):                                            "one JSON value",
	"/**/" + call("1", "delete"):                                              "one JSON value",
	"{\x00}\x00":                                                              "one JSON value",
	"{\"meth\xffod\":1}":                                                      "UTF-8",
	"[" + strings.Repeat("{},", maxBatchLength) + "{}]":                       "batch",
	strings.Repeat("[", 20_000) + strings.Repeat("]", 20_000):                 "one JSON value",
}

func manyKeys(count int) string {
	var members []string
	for i := range count {
		members = append(members, `"`+strconv.Itoa(i)+`":0`)
	}
	return "{" + strings.Join(members, ",") + "}"
}

func TestParseTakesLittleMemoryWhateverTheShapeOfARequest(t *testing.T) {
	for _, text := range []string{
		"[" + strings.Repeat("0,", MaxRequestSize/2-2) + "0]",
		manyKeys(MaxRequestSize / 12),
		`{"method":"tools/call","params":{"name":"a","arguments":` + manyKeys(MaxRequestSize/12) + "}}",
	} {
		body := []byte(text)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, _ = Parse(body)
		runtime.ReadMemStats(&after)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(MaxRequestSize/4), "%.20s", text)
		assert.Equal(t, text, string(body), "the body is forwarded, so it must not be changed")
	}
}

func TestParseFindsEveryCall(t *testing.T) {
	for body, tools := range readable {
		request, err := Parse([]byte(body))
		require.NoError(t, err, body)
		assert.Equal(t, tools, request.Tools, body)
	}
}

func TestParseRefusesWhatAnotherParserCouldReadDifferently(t *testing.T) {
	for body, cause := range unreadable {
		_, err := Parse([]byte(body))
		assert.ErrorContains(t, err, cause, "%.100s", body)
	}
}

func TestARefusalAnswersEachMessageThatHasAnID(t *testing.T) {
	const failure = `"jsonrpc":"2.0","error":{"code":-32602,"message":"no"}`
	for body, want := range map[string]string{
		call("12345678901234567890", "a"):                                `{"id":12345678901234567890,` + failure + `}`,
		"[" + call("1", "a") + `,{"method":"x"},` + call("2", "c") + "]": `[{"id":1,` + failure + `},{"id":2,` + failure + `}]`,
		"not JSON": `{"id":null,` + failure + `}`,
	} {
		request, _ := Parse([]byte(body))
		got, isAwaited := request.Refusal(InvalidParams, "no")
		assert.JSONEq(t, want, string(got))
		assert.Equal(t, body != "not JSON", isAwaited)
	}
}

const (
	fullList     = `{"id":1,"result":{"nextCursor":"2","tools":[{"name":"delete"},{"name":"search","max":1e400}]}}`
	filteredList = `{"id":1,"result":{"nextCursor":"2","tools":[{"name":"search","max":1e400}]}}`
)

func allowsSearch(tool string) bool { return tool == "search" }

func TestFilterToolsChangesOnlyLists(t *testing.T) {
	for message, want := range map[string]string{
		fullList:                              filteredList,
		`[{"id":2},` + fullList + "]":         `[{"id":2},` + filteredList + "]",
		`{"result":{"tools":[{"name":"a"}]}}`: `{"result":{"tools":[]}}`,
		`{"result": {"content": "tools"}}`:    `{"result": {"content": "tools"}}`,
		"not JSON":                            "not JSON",
	} {
		got, changed := FilterTools([]byte(message), allowsSearch)
		assert.Equal(t, want, string(got))
		assert.Equal(t, want != message, changed)
	}
}

func filterEvents(stream io.Reader) (parts []string, err error) {
	filter := NewEventFilter(stream, allowsSearch)
	for {
		part, err := filter.Next()
		if err != nil {
			return parts, err
		}
		parts = append(parts, string(part))
	}
}

func TestEventFilterPassesEachPartOnWithoutWaitingForMore(t *testing.T) {
	errWouldBlock := errors.New("nothing more has come")
	for _, end := range []string{"\n", "\r\n", "\r"} {
		stream := "\ufeff: ping\n\ndata: " + fullList[:8] + "\nid: 7\ndata:" + fullList[8:] + "\n\ndata: other\n\n"
		reader := io.MultiReader(strings.NewReader(strings.ReplaceAll(stream, "\n", end)), iotest.ErrReader(errWouldBlock))

		parts, err := filterEvents(iotest.OneByteReader(reader))
		require.ErrorIs(t, err, errWouldBlock)
		assert.Equal(t, []string{": ping\n", "\n", "id: 7\ndata: " + filteredList + "\n\n", "data: other\n\n"}, parts)
	}
}

func TestEventFilterRefusesAnEventPastTheLimit(t *testing.T) {
	_, err := filterEvents(strings.NewReader("data: " + strings.Repeat("x", MaxResponseSize)))
	assert.ErrorIs(t, err, ErrResponseTooLarge)
}

// FuzzParse compares Parse with encoding/json, which ignores the case of keys and takes the last of duplicates.
func FuzzParse(f *testing.F) {
	for body := range readable {
		f.Add(body)
	}
	for body := range unreadable {
		f.Add(body[:min(len(body), 200)])
	}
	f.Fuzz(func(t *testing.T, body string) {
		request, err := Parse([]byte(body))
		refusal, _ := request.Refusal(InvalidRequest, "no")
		require.True(t, json.Valid(refusal))
		if err != nil {
			return
		}

		var messages []struct {
			Method string
			Params struct{ Name string }
		}
		if !request.isBatch {
			body = "[" + body + "]"
		}
		_ = json.Unmarshal([]byte(body), &messages) // It goes on after a value of the wrong type.
		for _, message := range messages {
			if message.Method == CallMethod {
				require.Contains(t, request.Tools, message.Params.Name)
			}
		}
	})
}

func FuzzEventFilter(f *testing.F) {
	f.Add("event: message\r\ndata: " + fullList + "\r\n\r\n")
	f.Add("data: [" + fullList + ",\ndata: 1]\n\n:\n")
	f.Fuzz(func(t *testing.T, stream string) {
		parts, err := filterEvents(strings.NewReader(stream))
		require.ErrorIs(t, err, io.EOF)

		// A second pass finds nothing left to remove. The comment keeps it from taking a byte order mark for the stream's.
		once := ":\n" + strings.Join(parts, "")
		again, _ := filterEvents(strings.NewReader(once))
		require.Equal(t, once, strings.Join(again, ""))
	})
}
