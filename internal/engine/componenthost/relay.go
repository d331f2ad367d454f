package componenthost

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	_ "embed"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/engine/wasmtime"
)

// wasmtime's HTTP client trusts only the public roots that are compiled into it, and so not the sandbox's CA. Its C API
// cannot change that. So redirect.wat points each request at a relay in this process, which adds the TLS. The relay is
// inside the jail and behind the gateway, like any other client, and has no right that the engine lacks.

//go:embed redirect.wat
var redirectSource string

// relayRequests sends the wasi:http requests of a component with the given imports through a relay.
func relayRequests(engine *wasmtime.Engine, store *wasmtime.Store, imports, env []string) error {
	if findInterface(imports, handlerInterface) == "" {
		return nil
	}
	listener, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(protocol.RelayAddress, 0)))
	if err != nil {
		return err
	}
	// The pod's other containers can connect too, but do not know this.
	prefix := "/" + rand.Text() + "/"
	transport := sync.OnceValue(func() *http.Transport { return newTransport(env) })
	server := &http.Server{Handler: relay{prefix: prefix, transport: transport}, ReadHeaderTimeout: time.Minute, ErrorLog: silent}
	go func() { _ = server.Serve(listener) }()

	address := listener.Addr().String()
	redirect, err := engine.CompileText(strings.NewReplacer(
		"{prefix}", prefix, "{prefix-size}", fmt.Sprint(len(prefix)),
		"{address}", address, "{address-size}", fmt.Sprint(len(address)),
	).Replace(redirectSource))
	if err != nil {
		return err
	}
	handle, err := store.Instantiate(redirect, "handle")
	if err != nil {
		return err
	}
	// A composed component can import several versions of the interface.
	for _, name := range imports {
		if strings.HasPrefix(name, handlerInterface) {
			if err := store.Replace(name, "handle", handle); err != nil {
				return err
			}
		}
	}
	return nil
}

// silent is for net/http's messages, since stderr belongs to the component.
var silent = log.New(io.Discard, "", 0)

// newTransport trusts what a Go program in the container would, or the host's roots if the container has none.
func newTransport(env []string) *http.Transport {
	for _, entry := range env {
		if name, value, _ := strings.Cut(entry, "="); name == "SSL_CERT_FILE" || name == "SSL_CERT_DIR" {
			_ = os.Setenv(name, value)
		}
	}
	roots, err := x509.SystemCertPool()
	if err != nil || roots.Equal(x509.NewCertPool()) {
		roots = x509.NewCertPool()
		bundle, _ := os.ReadFile(protocol.HostRoots)
		roots.AppendCertsFromPEM(bundle)
	}
	return &http.Transport{
		DialContext:         dial,
		TLSHandshakeTimeout: defaultConnectTimeout,
		TLSClientConfig:     &tls.Config{RootCAs: roots},
		DisableCompression:  true,
		MaxIdleConns:        16,
		IdleConnTimeout:     90 * time.Second,
	}
}

// defaultConnectTimeout is wasmtime's own.
const defaultConnectTimeout = 10 * time.Minute

// connectTimeoutKey is the key, in a request's context, of the timeout that the component has set, or of zero.
type connectTimeoutKey struct{}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	timeout, _ := ctx.Value(connectTimeoutKey{}).(time.Duration)
	dialer := net.Dialer{Timeout: cmp.Or(timeout, defaultConnectTimeout)}
	return dialer.DialContext(ctx, network, address)
}

// relay sends a request on to the URL that is encoded in its path.
type relay struct {
	prefix    string
	transport func() *http.Transport
}

// forwardingHeaders are those that ReverseProxy removes from a request, though they are not hop-by-hop.
var forwardingHeaders = []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"}

func (r relay) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	encoded, hasPrefix := strings.CutPrefix(request.RequestURI, r.prefix)
	target, connectTimeout, ok := decodeTarget(encoded)
	if !hasPrefix || !ok {
		panic(http.ErrAbortHandler)
	}
	// net/http would add these to a response that lacks them.
	w.Header()["Content-Type"] = nil
	w.Header()["Date"] = nil
	_ = http.NewResponseController(w).EnableFullDuplex()

	proxy := httputil.ReverseProxy{
		Transport:     r.transport(),
		FlushInterval: -1,
		ErrorLog:      silent,
		Rewrite: func(rewritten *httputil.ProxyRequest) {
			rewritten.Out.URL = target
			rewritten.Out.Host = target.Host
			for _, name := range forwardingHeaders {
				rewritten.Out.Header[name] = request.Header[name]
			}
		},
		// A status such as 502 would pass for the server's. The component gets an error code, which cannot carry the cause.
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			if request.Context().Err() == nil {
				printError(fmt.Errorf("%s://%s: %w", target.Scheme, target.Host, err))
			}
			panic(http.ErrAbortHandler)
		},
	}
	proxy.ServeHTTP(w, request.WithContext(context.WithValue(request.Context(), connectTimeoutKey{}, connectTimeout)))
}
