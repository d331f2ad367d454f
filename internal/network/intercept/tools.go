package intercept

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/network/httprule"
	"github.com/bulkhead-runtime/bulkhead/internal/network/mcp"
)

var errBodyTooLarge = fmt.Errorf("is larger than %d MiB", mcp.MaxRequestSize>>20)

// formBody matches a form, such as OAuth's token request, that no JSON parser could find an object in.
var formBody = regexp.MustCompile(`^[\w.~*+%=&:/@,-]*$`)

// toolRequest is what a request to a server with mcp_tools asks for.
type toolRequest struct {
	mcp.Request
	// err completes a sentence that starts with the request. It is set if the request cannot be judged.
	err error
}

// readToolRequest reads the whole body. It looks at every body, whatever its method and type, since servers may ignore those.
func (x *exchange) readToolRequest(ctx context.Context) *toolRequest {
	request := x.request
	size := request.ContentLength
	if size == unknownLength {
		size = mcp.MaxRequestSize
	}

	var err error
	switch {
	case size > mcp.MaxRequestSize:
		err = errBodyTooLarge
	case size > 0:
		err = x.share.awaitBody(ctx, size)
		if err == nil {
			err = x.readWholeBody(size)
		}
	}
	body := x.wholeBody

	mediaType, parameters, typeErr := mime.ParseMediaType(strings.Join(request.Header.Values("Content-Type"), ","))
	charset, hasCharset := parameters["charset"]
	hasType := request.Header["Content-Type"] != nil

	var parsed toolRequest
	switch {
	case errors.Is(err, errBodyTooLarge):
		parsed.err = err
	case err != nil:
		parsed.err = errors.New("did not arrive whole")
	case len(body) == 0:
	case len(codingsOf(request.Header, "Content-Encoding")) > 0:
		parsed.err = errors.New("is compressed")
	case hasType && typeErr != nil, hasCharset && !strings.EqualFold(charset, "utf-8"):
		parsed.err = errors.New("has a Content-Type that is not valid, or whose charset is not UTF-8")
	case mediaType == "application/x-www-form-urlencoded" && formBody.Match(body):
	default:
		parsed.Request, parsed.err = mcp.Parse(body)
	}

	// From version 2026-07-28 of the protocol, a gateway may route a call by these headers alone.
	isCall := func(method string) bool { return strings.EqualFold(method, mcp.CallMethod) }
	if slices.ContainsFunc(request.Header.Values("Mcp-Method"), isCall) {
		for _, name := range request.Header.Values("Mcp-Name") {
			if name = decodeHeaderText(name); !slices.Contains(parsed.Tools, name) {
				parsed.Tools = append(parsed.Tools, name)
			}
		}
	}
	return &parsed
}

// decodeHeaderText undoes MCP's encoding of a text that a header could not have.
func decodeHeaderText(text string) string {
	encoded, hasPrefix := strings.CutPrefix(text, "=?base64?")
	decoded, err := base64.StdEncoding.DecodeString(strings.TrimSuffix(encoded, "?="))
	if !hasPrefix || err != nil {
		return text
	}
	return string(decoded)
}

// judgeTools applies mcp_tools. A verdict that allows has a rule only if a tool is called.
func (x *exchange) judgeTools(rules httprule.Rules) httprule.Verdict {
	refuse := func(what string) httprule.Verdict {
		return httprule.Verdict{Rule: httprule.RuleTools, Reason: httprule.RuleTools + " cannot judge a request that " + what}
	}
	switch {
	case x.tools == nil && x.request.ContentLength != 0:
		return refuse("began before the rule did")
	case x.tools == nil:
		return httprule.Verdict{Allowed: true}
	case x.tools.err != nil:
		return refuse(x.tools.err.Error())
	}

	verdict := httprule.Verdict{Allowed: true}
	for _, tool := range x.tools.Tools {
		verdict = rules.Tool(tool)
		if !verdict.Allowed {
			break
		}
	}
	return verdict
}

// refuseToolRequest answers with a JSON-RPC error. The status is 200 if a caller awaits that, because SDKs end the whole session
// after an HTTP error.
func (x *exchange) refuseToolRequest() {
	code := mcp.InvalidParams
	if x.tools.err != nil {
		code = mcp.InvalidRequest
	}
	body, isAwaited := x.tools.Refusal(code, x.explanation())

	status := http.StatusForbidden
	switch {
	case isAwaited:
		status = http.StatusOK
	case errors.Is(x.tools.err, errBodyTooLarge):
		status = http.StatusRequestEntityTooLarge
	}
	x.answer(status, "application/json", body)
}

// mayListTools reports whether a response has to be filtered. A stream that is opened with GET can carry the response to an
// earlier request.
func (x *exchange) mayListTools() bool {
	if x.tools == nil || x.settings.AuditHTTP {
		return false
	}
	return x.tools.ListsTools || x.request.Method == http.MethodGet
}

// filterTools removes the tools that may not be called from a response that has been decoded.
func (x *exchange) filterTools(response *http.Response) error {
	allows := func(tool string) bool {
		rules, _ := httprule.For(x.Interceptor.settings().HTTP, x.server)
		return rules.Tool(tool).Allowed
	}

	mediaType, _, _ := mime.ParseMediaType(response.Header.Get("Content-Type"))
	switch {
	case mediaType == "text/event-stream":
		replaceBody(response, &pieceReader{next: mcp.NewEventFilter(response.Body, allows).Next})
		setLength(response, unknownLength)
	case x.tools.ListsTools:
		body, err := io.ReadAll(io.LimitReader(response.Body, mcp.MaxResponseSize+1))
		if err != nil {
			return err
		}
		if len(body) > mcp.MaxResponseSize {
			return mcp.ErrResponseTooLarge
		}
		body, _ = mcp.FilterTools(body, allows)
		replaceBody(response, bytes.NewReader(body))
		setLength(response, int64(len(body)))
	}
	return nil
}
