package inspect

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// forwardHTTP checks and forwards requests until the stream ends, or the server agrees to carry something else. It
// reports whether that has to be inspected in turn.
func (u *upload) forwardHTTP() (more bool, err error) {
	for first := true; ; first = false {
		if !first {
			if err := u.expectRequestLine(); err != nil {
				return false, err
			}
		}
		head, err := u.in.peekHeaders()
		if err != nil {
			return false, err
		}
		if first && string(head) == http2PrefaceHead && u.forward == nil {
			return false, u.forwardHTTP2()
		}

		request, refusal := u.checkRequest(head)
		if refusal != nil {
			return false, refusal.withHTTPResponse()
		}
		if err := u.forwardRequest(request, head); err != nil {
			return false, err
		}

		switched, err := u.awaitNextMessage()
		if err != nil {
			return false, err
		}
		if switched {
			return u.enterLayer(request), nil
		}
	}
}

// expectRequestLine refuses other data between requests at once, without waiting for the end of a head that has none.
func (u *upload) expectRequestLine() error {
	protocol, err := u.detectHTTP(true)
	if err == nil && protocol != protocolHTTP {
		return unnamed("it went on with something other than HTTP, which the server has not agreed to").withHTTPResponse()
	}
	return err
}

// checkRequest parses the head of a request, and checks each host in it.
func (u *upload) checkRequest(head []byte) (*http.Request, *Refusal) {
	request, err := parseRequest(head)
	if err != nil || request.ProtoMajor != 1 {
		return nil, unnamed("it is not a valid HTTP request")
	}
	fields, err := criticalFieldsIn(head)
	if err == nil {
		err = fields.checkFraming(request)
	}
	if err == nil && u.forward != nil {
		err = u.forward.check(request)
	}
	if err != nil {
		return nil, unnamed(err.Error())
	}
	if request.Host == "" {
		return nil, unnamed("its HTTP request has no host")
	}

	// If the request's target has a host, net/http uses that and discards the Host header. A server might use the header
	// instead, so both are checked.
	target := u.targetOf(request)
	claims := []Claim{target}
	for _, host := range fields.hosts {
		claims = append(claims, Claim{Host: normalize(hostname(host)), Port: target.Port, Proxied: target.Proxied})
	}
	for i, claim := range claims {
		if (i == 0 || claim != target) && !u.Allows(claim) {
			return nil, &Refusal{Reason: "the host in HTTP is not allowed", Claim: &claim}
		}
	}
	return request, nil
}

// requestPath matches the start of a request line. Its last group is the path of the target, without the first slash.
var requestPath = regexp.MustCompile(`^[^ ]+ ((?:[a-zA-Z]+://[^/ ]*)?/([^\x00- \x7f]*)) `)

// parseRequest hides the target's path from net/http, which refuses some that servers accept, such as /50%off.
func parseRequest(head []byte) (*http.Request, error) {
	var target string
	if match := requestPath.FindSubmatchIndex(head); match != nil {
		target = string(head[match[2]:match[3]])
		head = slices.Concat(head[:match[4]], head[match[5]:])
	}

	request, err := http.ReadRequest(bufio.NewReaderSize(bytes.NewReader(head), len(head)))
	if err != nil {
		return nil, err
	}
	request.RequestURI = cmp.Or(target, request.RequestURI)
	return request, nil
}

// targetOf returns what a request asks for. One that is meant for a proxy has a host and a port in its target.
func (u *upload) targetOf(request *http.Request) Claim {
	claim := u.claim(hostname(request.Host))
	if request.URL.Host == "" {
		return claim
	}

	claim.Proxied = true
	claim.Port = map[string]uint16{"http": httpPort, "ws": httpPort, "https": httpsPort, "wss": httpsPort}[request.URL.Scheme]
	if text := request.URL.Port(); text != "" {
		port, err := strconv.ParseUint(text, 10, 16)
		claim.Port = uint16(port)
		if err != nil {
			claim.Port = 0 // Only an entry for every port covers that.
		}
	}
	return claim
}

func hostname(authority string) string {
	return (&url.URL{Host: authority}).Hostname()
}

// criticalFields are the headers that a server could read otherwise than net/http does.
type criticalFields struct {
	hosts                          []string
	hasLength, hasTransferEncoding bool
}

func criticalFieldsIn(head []byte) (criticalFields, error) {
	var fields criticalFields
	_, lines, _ := bytes.Cut(head, []byte("\n"))
	for line := range strings.Lines(string(lines)) {
		rawKey, value, _ := strings.Cut(line, ":")
		key := strings.ToLower(strings.TrimSpace(rawKey))
		switch key {
		case "host":
			fields.hosts = append(fields.hosts, strings.TrimSpace(value))
		case "content-length":
			fields.hasLength = true
		case "transfer-encoding":
			fields.hasTransferEncoding = true
		default:
			continue
		}
		if !httpguts.ValidHeaderFieldName(rawKey) {
			return fields, fmt.Errorf("its HTTP request has white space around the header name %s", key)
		}
	}
	return fields, nil
}

// checkFraming refuses a request whose end is open to dispute, since its body could smuggle another request.
func (f criticalFields) checkFraming(request *http.Request) error {
	isChunked := len(request.TransferEncoding) > 0
	hasBody := isChunked || request.ContentLength > 0
	if (f.hasTransferEncoding && (f.hasLength || !isChunked)) || (hasBody && request.Method == http.MethodConnect) {
		return errors.New("the length of its HTTP request is ambiguous")
	}
	return nil
}

func (u *upload) forwardRequest(request *http.Request, head []byte) error {
	u.lastRequest = u.requests.add(request)

	if u.forward == nil {
		u.in.accept(len(head))
	} else if err := u.in.replace(len(head), u.forward.rewrite(request, head)); err != nil {
		return err
	}

	if len(request.TransferEncoding) > 0 {
		return u.in.passChunks()
	}
	return u.in.pass(request.ContentLength)
}

// awaitNextMessage waits until the client sends more, and reports whether that no longer is HTTP. The server decides: one
// that declines an upgrade or a tunnel goes on reading requests.
func (u *upload) awaitNextMessage() (switched bool, err error) {
	for {
		next, err := u.in.peek(1)
		if err != nil {
			return false, err
		}
		isLineEnd := next[0] == '\r' || next[0] == '\n'

		if u.lastRequest.maySwitch {
			if err := u.in.flush(); err != nil {
				return false, err
			}
			if u.lastRequest.awaitSwitch() {
				return true, nil
			}
		}
		// Some clients send an empty line after a body, which servers ignore.
		if !isLineEnd {
			return false, nil
		}
		u.in.accept(1)
	}
}

// enterLayer starts on what follows a request that the server has switched protocols for. It reports whether that has to
// be inspected.
func (u *upload) enterLayer(request *http.Request) bool {
	u.forward = nil
	u.lastRequest = nil
	if request.Method != http.MethodConnect {
		u.strict = false
		return !strings.EqualFold(request.Header.Get("Upgrade"), "websocket")
	}

	target := u.targetOf(request)
	u.port = target.Port
	u.tunnelHost = target.Host
	u.strict = IsWebPort(target.Port) && !u.tunnelsToAddress()
	return true
}
