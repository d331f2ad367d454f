package integration

import (
	"context"
	"encoding/base64"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"strings"
)

// webProxy is an HTTP proxy in the fake internet. It knows the names in zone without asking a resolver.
type webProxy struct {
	inet *fakeInternet
	// credentials is the USER:PASSWORD that it needs, if any.
	credentials string
	// refusesPort80 makes it refuse CONNECT to port 80, as Squid does by default.
	refusesPort80 bool
	// asked has the method and target of each request that had the right credentials.
	asked journal
}

// start serves on an address until the fake internet's test ends.
func (p *webProxy) start(address string) *webProxy {
	server := &http.Server{Handler: p}
	p.inet.t.Cleanup(func() { _ = server.Close() })
	inNetns(p.inet.t, p.inet.path, func() {
		listener := p.inet.listen(address)
		go func() { _ = server.Serve(listener) }()
	})
	return p
}

func (p *webProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	authorization := "Basic " + base64.StdEncoding.EncodeToString([]byte(p.credentials))
	if p.credentials != "" && r.Header.Get("Proxy-Authorization") != authorization {
		w.Header().Set("Proxy-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusProxyAuthRequired)
		return
	}

	p.asked.add(r.Method + " " + r.RequestURI)
	switch {
	case r.Method != http.MethodConnect:
		forwarder := httputil.ReverseProxy{
			Rewrite:   func(*httputil.ProxyRequest) {},
			Transport: &http.Transport{DialContext: p.dial, DisableKeepAlives: true},
		}
		forwarder.ServeHTTP(w, r)
	case p.refusesPort80 && strings.HasSuffix(r.Host, ":80"):
		w.WriteHeader(http.StatusForbidden)
	default:
		p.tunnel(w, r)
	}
}

func (p *webProxy) tunnel(w http.ResponseWriter, r *http.Request) {
	server, err := p.dial(r.Context(), "tcp", r.Host)
	if err != nil {
		w.WriteHeader(http.StatusBadGateway)
		return
	}
	defer server.Close()
	client, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer client.Close()

	_, _ = io.WriteString(client, "HTTP/1.1 200 Connection established\r\n\r\n")
	go func() {
		_, _ = io.Copy(server, buffered)
		_ = server.(*net.TCPConn).CloseWrite()
	}()
	_, _ = io.Copy(client, server)
}

func (p *webProxy) dial(_ context.Context, network, target string) (conn net.Conn, err error) {
	host, port, err := net.SplitHostPort(target)
	if err != nil {
		return nil, err
	}
	for _, record := range zone {
		if address, found := strings.CutPrefix(record, host+". A "); found {
			host = address
		}
	}
	if net.ParseIP(host) == nil {
		return nil, &net.DNSError{Name: host, IsNotFound: true}
	}
	inNetns(p.inet.t, p.inet.path, func() { conn, err = net.Dial(network, net.JoinHostPort(host, port)) })
	return conn, err
}
