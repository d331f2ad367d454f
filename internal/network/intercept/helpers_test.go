package intercept

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	// host is in the certificate of httptest's servers. Nothing is resolved: every connection goes to the test's own server.
	host        = "example.com"
	value       = "sk-real-0123456789abcdefghijklmnop"
	placeholder = "sk-PLACEHOLDERPLACEHOLDERPLACEHOLD"
	patience    = 30 * time.Second
)

var (
	hosts      = []policy.Destination{{Name: host, Port: 443}}
	withSecret = policy.Network{Secrets: []policy.Secret{{Env: "KEY", Hosts: hosts}}}
)

func must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}

func patterns(entries ...string) (parsed []policy.RequestPattern) {
	for _, entry := range entries {
		method, path, _ := strings.Cut(entry, " ")
		parsed = append(parsed, policy.RequestPattern{Method: method, Path: path})
	}
	return parsed
}

// fixture is an Interceptor between a client and a server of the test's own.
type fixture struct {
	*testing.T
	interceptor *Interceptor
	keys        *secret.Keys
	server      *httptest.Server
	trusted     *x509.CertPool
	client      *http.Client

	mu sync.Mutex
	// received has the requests that reached the server.
	received  []*http.Request
	records   []network.Exchange
	fileValue string
	fileErr   error
}

// forEachProtocol runs a test with a client that speaks HTTP/1.1, and with one that speaks HTTP/2.
func forEachProtocol(t *testing.T, rules policy.Network, handler http.HandlerFunc, test func(f *fixture)) {
	for _, protocol := range []string{"http1", "http2"} {
		t.Run(protocol, func(t *testing.T) {
			f := newFixture(t, rules, handler)
			f.speak(protocol)
			test(f)
		})
	}
}

func (f *fixture) speak(protocol string) {
	protocols := new(http.Protocols)
	protocols.SetHTTP1(protocol == "http1")
	protocols.SetHTTP2(protocol == "http2")
	f.client.Transport.(*http.Transport).Protocols = protocols
}

func newFixture(t *testing.T, rules policy.Network, handler http.HandlerFunc, configure ...func(*http.Server)) *fixture {
	f := &fixture{T: t, trusted: x509.NewCertPool(), fileValue: value}
	f.server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.mu.Lock()
		f.received = append(f.received, r.Clone(context.Background()))
		f.mu.Unlock()
		if handler != nil {
			handler(w, r)
		}
	}))
	f.server.EnableHTTP2 = true
	f.server.TLS = &tls.Config{NextProtos: []string{alpnHTTP2, alpnHTTP1}}
	f.server.Config.ErrorLog = silent
	for _, change := range configure {
		change(f.server.Config)
	}
	f.server.StartTLS()
	t.Cleanup(f.server.Close)

	roots := x509.NewCertPool()
	roots.AddCert(f.server.Certificate())
	f.keys = &secret.Keys{
		Authority:   must(secret.NewAuthority()),
		Credentials: []secret.Credential{{Env: "KEY", Placeholder: placeholder, Value: value}},
	}
	f.trusted.AddCert(must(x509.ParseCertificate(f.keys.Authority.Certificate)))
	f.interceptor = must(New(Config{Authority: f.keys.Authority, SystemRoots: roots, ReadSecret: f.readSecret, Report: f.report}))
	f.interceptor.Update(rules, f.keys)

	f.client = &http.Client{
		Timeout:       patience,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			TLSClientConfig:    &tls.Config{RootCAs: f.trusted},
			DisableCompression: true,
			DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
				name, _, _ := net.SplitHostPort(address)
				return f.connect(name)
			},
		},
	}
	return f
}

func (f *fixture) readSecret(context.Context, string) (string, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.fileValue, f.fileErr
}

func (f *fixture) report(record network.Exchange) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.records = append(f.records, record)
}

// connect returns the client's end of a connection that the Interceptor serves.
func (f *fixture) connect(serverName string) (net.Conn, error) {
	dial := func(context.Context) (net.Conn, error) { return net.Dial("tcp", f.server.Listener.Addr().String()) }
	server, err := dial(f.Context())
	if err != nil {
		return nil, err // A client's spare connection can come after the test has ended.
	}

	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	client := must(net.Dial("tcp", listener.Addr().String()))
	accepted := must(listener.Accept())

	go f.interceptor.Serve(f.Context(), Connection{
		Client:     accepted,
		Server:     server,
		Dial:       dial,
		ServerName: serverName,
		Port:       443,
		Allows:     func(string) egress.Verdict { return egress.Verdict{Allowed: true} },
	})
	return client, nil
}

// start sends a request with headers such as "X-Api-Key: text", and returns once the response has begun.
func (f *fixture) start(method, url string, body io.Reader, headers ...string) *http.Response {
	f.Helper()
	if strings.HasPrefix(url, "/") {
		url = "https://" + host + url
	}
	request := must(http.NewRequestWithContext(f.Context(), method, url, body))
	for _, header := range headers {
		name, text, _ := strings.Cut(header, ": ")
		request.Header.Add(name, text)
	}
	request.Host = request.Header.Get("Host")
	response, err := f.client.Do(request)
	require.NoError(f, err)
	f.Cleanup(func() { _ = response.Body.Close() })
	return response
}

// reply is a whole response.
type reply struct {
	status          int
	header, trailer http.Header
	body            string
}

func (f *fixture) send(method, url, body string, headers ...string) reply {
	f.Helper()
	response := f.start(method, url, strings.NewReader(body), headers...)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	require.NoError(f, err)
	return reply{status: response.StatusCode, header: response.Header, trailer: response.Trailer, body: string(data)}
}

// sendRaw writes bytes on a new TLS connection, and returns a reader of what comes back.
func (f *fixture) sendRaw(text string) (*tls.Conn, *bufio.Reader) {
	conn := tls.Client(must(f.connect(host)), &tls.Config{RootCAs: f.trusted, ServerName: host})
	f.Cleanup(func() { _ = conn.Close() })
	require.NoError(f, conn.SetDeadline(time.Now().Add(patience)))
	must(io.WriteString(conn, text))
	return conn, bufio.NewReader(conn)
}

func (f *fixture) takeRequests() []*http.Request {
	f.mu.Lock()
	defer f.mu.Unlock()
	received := f.received
	f.received = nil
	return received
}

func (f *fixture) onlyRequest() *http.Request {
	f.Helper()
	received := f.takeRequests()
	require.Len(f, received, 1)
	return received[0]
}

// lastRecord waits for a record with an action, and returns the latest.
func (f *fixture) lastRecord(action string) (found network.Exchange) {
	f.Helper()
	require.Eventually(f, func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		for _, found = range slices.Backward(f.records) {
			if found.Action == action {
				return true
			}
		}
		return false
	}, patience, time.Millisecond)
	return found
}

func flush(w http.ResponseWriter) { _ = http.NewResponseController(w).Flush() }

// expect reads the next bytes of a stream.
func expect(t testing.TB, stream io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(stream, got)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}
