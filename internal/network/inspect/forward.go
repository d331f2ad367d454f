package inspect

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"strings"
)

// ForwardProxy turns a client's requests into those for an HTTP proxy, which have an absolute URL as their target.
type ForwardProxy struct {
	// Authority is the server for every request. If it is empty, each request's own host is used.
	Authority string
	// Authorization is the value of the Proxy-Authorization header, or empty.
	Authorization string
}

func (*ForwardProxy) check(request *http.Request) error {
	// The answer to TRACE is a copy of the request, which would give the client the proxy's credentials.
	if strings.EqualFold(request.Method, http.MethodTrace) || strings.EqualFold(request.Method, http.MethodConnect) {
		return errors.New("TRACE and CONNECT cannot be sent through network.proxy to this port")
	}
	if !strings.HasPrefix(request.RequestURI, "/") {
		return errors.New("only a request for a path can be sent through network.proxy to this port")
	}
	return nil
}

// rewrite returns the head that is sent in place of the client's.
func (p *ForwardProxy) rewrite(request *http.Request, head []byte) []byte {
	authority := p.Authority
	if authority == "" {
		// A port in the Host header has not been checked, so it is left out.
		authority = normalize(hostname(request.Host))
	}

	rewritten := fmt.Appendf(nil, "%s http://%s%s %s\r\n", request.Method, authority, request.RequestURI, request.Proto)
	if p.Authorization != "" {
		rewritten = fmt.Appendf(rewritten, "Proxy-Authorization: %s\r\n", p.Authorization)
	}
	_, headers, _ := bytes.Cut(head, []byte("\n"))
	return append(rewritten, headers...)
}

// HidesPage reports whether the client must get only the status of a response.
func (p *ForwardProxy) HidesPage(response *http.Response) bool {
	return p.Authorization != "" && mayBeFromProxy(response)
}

// mayBeFromProxy reports whether a response could be the proxy's own error page. Those can quote the request, with its
// credentials, as Squid's did before version 7.2 (CVE-2025-62168).
func mayBeFromProxy(response *http.Response) bool {
	switch response.StatusCode {
	case http.StatusBadRequest, http.StatusForbidden, http.StatusProxyAuthRequired:
		return true
	}
	isMarked := response.Header.Get("X-Squid-Error") != "" || response.Header.Get("Proxy-Status") != ""
	return response.StatusCode >= http.StatusInternalServerError || (isMarked && response.StatusCode > http.StatusBadRequest)
}

// withoutPage returns a response that has only the status of an error, and ends the connection.
func withoutPage(response *http.Response) []byte {
	return fmt.Appendf(nil, "HTTP/1.1 %d %s\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
		response.StatusCode, http.StatusText(response.StatusCode))
}
