package intercept

import (
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// postInParallel requires each of some workers' requests to succeed.
func (f *fixture) postInParallel(workers, each int) {
	f.send("GET", "/first", "") // The others share its connection.
	var group sync.WaitGroup
	for range workers {
		group.Go(func() {
			for range each {
				request := must(http.NewRequestWithContext(f.Context(), "POST", "https://"+host, strings.NewReader("text")))
				response, err := f.client.Do(request)
				if assert.NoError(f, err) {
					assert.Equal(f, http.StatusOK, response.StatusCode)
					_ = response.Body.Close()
				}
			}
		})
	}
	group.Wait()
}

func TestMoreStreamsPassThanTheServerAllowsOnOneConnection(t *testing.T) {
	handler := func(w http.ResponseWriter, r *http.Request) {
		flush(w)
		<-r.Context().Done()
	}
	f := newFixture(t, withSecret, handler, func(s *http.Server) { s.HTTP2 = &http.HTTP2Config{MaxConcurrentStreams: 10} })
	f.speak("http2")
	for range 35 {
		assert.Equal(t, http.StatusOK, f.start("GET", "/", nil).StatusCode) //nolint:bodyclose // The fixture closes it.
	}
}

func TestNoRequestIsLostWhenTheServerRetiresItsConnections(t *testing.T) {
	var count atomic.Int64
	handler := func(w http.ResponseWriter, _ *http.Request) {
		if count.Add(1)%50 == 0 {
			w.Header().Set("Connection", "close") // HTTP/2 sends GOAWAY.
		}
	}
	forEachProtocol(t, withSecret, handler, func(f *fixture) { f.postInParallel(8, 50) })
}

func TestTheClientsConnectionEndsWithTheServers(t *testing.T) {
	f := newFixture(t, withSecret, nil)
	_, reader := f.sendRaw("GET / HTTP/1.1\r\nHost: " + host + "\r\n\r\n")
	expect(t, reader, "HTTP/1.1 200")

	f.server.CloseClientConnections()
	_, err := io.Copy(io.Discard, reader)
	require.NoError(t, err)
}

func TestAStalledUploadHoldsUpNoOther(t *testing.T) {
	arrived := make(chan struct{})
	f := newFixture(t, withSecret, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stalled" {
			close(arrived)
			flush(w)
			<-r.Context().Done()
		}
		_, _ = io.Copy(io.Discard, r.Body)
	}, func(s *http.Server) { s.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerConnection: 64 << 20} })
	f.speak("http2")

	large := strings.Repeat("x", 4*maxWindow)
	f.start("POST", "/stalled", strings.NewReader(large)) //nolint:bodyclose // The fixture closes it.
	<-arrived
	assert.Equal(t, http.StatusOK, f.send("POST", "/", large).status)
}

func TestRequestsBeyondTheMemoryLimitTakeTurns(t *testing.T) {
	const limit = 16 * requestCost
	var open, most atomic.Int64
	f := newFixture(t, withSecret, func(http.ResponseWriter, *http.Request) {
		defer open.Add(-1)
		if now := open.Add(1); now > most.Load() {
			most.Store(now)
		}
	})
	f.interceptor.memory = newMemory(limit)
	f.speak("http2")

	f.postInParallel(20, 10)
	assert.LessOrEqual(t, most.Load(), int64(limit/4/requestCost))
}

func TestUploadsThatWaitForMemoryLeaveAWindowForTheOthers(t *testing.T) {
	f := newFixture(t, withTools, func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) })
	f.interceptor.memory = newMemory(64 << 20)
	f.speak("http2")
	f.send("GET", "/first", "") // The others share its connection.

	call := callOf("search_code") + strings.Repeat(" ", 4*smallWindow)
	var group sync.WaitGroup
	for range maxStreams - 1 {
		group.Go(func() {
			// A body of unknown length waits for room for the largest, so only two are read at once.
			body := io.MultiReader(strings.NewReader(call))
			response, err := f.client.Do(must(http.NewRequestWithContext(f.Context(), "POST", "https://"+host, body)))
			if assert.NoError(f, err) {
				assert.Equal(f, http.StatusOK, response.StatusCode)
				_ = response.Body.Close()
			}
		})
	}
	group.Wait()
}

func TestTheClientIsToldWhenTheProxyClosesTheServersConnection(t *testing.T) {
	// Like Python's http.server, this one does not repeat a request's "Connection: close".
	f := newFixture(t, withSecret, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
	})
	_, reader := f.sendRaw("DELETE / HTTP/1.1\r\nHost: " + host + "\r\nContent-Length: 2\r\n\r\n{}")
	response, err := http.ReadResponse(reader, nil)
	require.NoError(t, err)
	defer response.Body.Close()
	assert.True(t, response.Close, "the client would send its next request on a connection that is being closed")
}

func TestAToolCallThatAwaitsAnAnswerLeavesRoomForIt(t *testing.T) {
	handler := func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.URL.Path == "/call" {
			flush(w)
			<-r.Context().Done()
		}
	}
	forEachProtocol(t, withTools, handler, func(f *fixture) {
		f.interceptor.memory = newMemory(32 << 20)
		f.start("POST", "/call", strings.NewReader(callOf("search_code"))) //nolint:bodyclose // The fixture closes it.

		// A body of unknown length needs all the room that there is.
		answer := io.MultiReader(strings.NewReader(`{"jsonrpc":"2.0","id":1,"result":{}}`))
		assert.Equal(f, http.StatusOK, f.start("POST", "/", answer).StatusCode) //nolint:bodyclose // Likewise.
	})
}
