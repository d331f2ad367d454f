package standin

import (
	"fmt"
	"io"
	"net/http"
)

// Model streams one reply to every request, as server-sent events.
type Model struct {
	// Key is the only API key that it accepts.
	Key string
	// Reply has the text of each event.
	Reply []string
	// Next, if it is not nil, must deliver a value after each part of the reply before the stream goes on.
	Next <-chan struct{}
}

// ServeAnthropic answers POST /v1/messages of Anthropic's API, whose SDKs have sent the key in either of two headers.
func (m Model) ServeAnthropic(w http.ResponseWriter, r *http.Request) {
	if !startStream(w, r, r.Header.Get("X-Api-Key") == m.Key || r.Header.Get("Authorization") == "Bearer "+m.Key) {
		return
	}
	send := func(kind, fields string) { sendEvent(w, "event: "+kind+"\n", `{"type":"`+kind+`"`+fields+"}") }

	send("message_start", `,"message":{"id":"msg_1","type":"message","role":"assistant","model":"stand-in",`+
		`"content":[],"usage":{"input_tokens":1,"output_tokens":1}}`)
	send("content_block_start", `,"index":0,"content_block":{"type":"text","text":""}`)
	for _, text := range m.Reply {
		send("content_block_delta", fmt.Sprintf(`,"index":0,"delta":{"type":"text_delta","text":%q}`, text))
		m.wait(r)
	}
	send("content_block_stop", `,"index":0`)
	send("message_delta", `,"delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":1}`)
	send("message_stop", "")
}

// ServeOpenAI answers POST /v1/chat/completions of OpenAI's API.
func (m Model) ServeOpenAI(w http.ResponseWriter, r *http.Request) {
	if !startStream(w, r, r.Header.Get("Authorization") == "Bearer "+m.Key) {
		return
	}
	for _, text := range m.Reply {
		sendEvent(w, "", fmt.Sprintf(`{"id":"1","object":"chat.completion.chunk","created":1,"model":"stand-in",`+
			`"choices":[{"index":0,"delta":{"content":%q}}]}`, text))
		m.wait(r)
	}
	sendEvent(w, "", "[DONE]")
}

func (m Model) wait(r *http.Request) {
	if m.Next == nil {
		return
	}
	select {
	case <-m.Next:
	case <-r.Context().Done():
	}
}

// startStream reads the request, and reports whether the stream may follow.
func startStream(w http.ResponseWriter, r *http.Request, hasKey bool) bool {
	_, _ = io.Copy(io.Discard, r.Body)
	if !hasKey {
		http.Error(w, "the API key is wrong", http.StatusUnauthorized)
		return false
	}
	w.Header().Set("Content-Type", "text/event-stream")
	return true
}

func sendEvent(w http.ResponseWriter, head, data string) {
	_, _ = io.WriteString(w, head+"data: "+data+"\n\n")
	_ = http.NewResponseController(w).Flush()
}
