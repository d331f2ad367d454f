package httprule

import (
	"fmt"
	"net/url"
	"slices"
	"strings"
)

var (
	// methodHeaders make many frameworks run the handler of another method.
	methodHeaders = []string{"x-http-method-override", "x-http-method", "x-method-override"}
	// routingHeaders make some servers serve another path or host. httputil.ReverseProxy removes X-Forwarded-Host itself.
	routingHeaders = []string{
		"x-original-url", "x-original-uri", "x-rewrite-url", "x-forwarded-uri", "x-forwarded-path", "x-forwarded-prefix",
		"x-forwarded-host", "x-original-host", "x-host", "x-http-host-override",
	}
	// framingHeaders are dangerous with an underscore, which net/http does not take for a hyphen and some servers do.
	framingHeaders = []string{"content-length", "transfer-encoding", "content-encoding", "content-type"}
)

// Head is a request without its body.
type Head struct {
	Method string
	// Path and Query are percent-encoded as they are sent.
	Path, Query string
	Header      map[string][]string
}

// Head decides a request by its method and path, and by all else in its head that could make a server take it for another.
func (r Rules) Head(head Head) Verdict {
	verdict := r.Request(head.Method, head.Path)
	if !verdict.Allowed || (!r.LimitsRequests() && !r.LimitsTools()) {
		return verdict
	}

	for name, values := range head.Header {
		folded := foldHeader(name)
		isDisguised := strings.Contains(name, "_") && slices.Contains(framingHeaders, folded)
		if isDisguised || slices.Contains(routingHeaders, folded) {
			return cannotJudge(r.setting(), "a request with the header "+name+", by which a server may read it differently")
		}
		if folded == "upgrade" && r.LimitsTools() && strings.Contains(strings.ToLower(strings.Join(values, ",")), "websocket") {
			return cannotJudge(RuleTools, "a request that opens a WebSocket; use streamable HTTP")
		}
	}

	methods := overridingMethods(head)
	if len(methods) == 0 || !r.LimitsRequests() {
		return verdict
	}
	if len(methods) > 1 {
		return cannotJudge(r.setting(), "a request that asks to be taken for several methods")
	}
	if overridden := r.Request(methods[0], head.Path); !overridden.Allowed {
		overridden.Reason = fmt.Sprintf("it asks to be taken for %.32q, and %s", methods[0], overridden.Reason)
		return overridden
	}
	return verdict
}

func cannotJudge(setting, what string) Verdict {
	return Verdict{Rule: setting, Reason: setting + " cannot judge " + what}
}

// foldHeader spells a header's name as servers that follow CGI see it, for which an underscore is a hyphen.
func foldHeader(name string) string {
	return strings.ReplaceAll(strings.ToLower(name), "_", "-")
}

// overridingMethods returns the distinct methods that a request asks to be taken for, in a header or in its query.
func overridingMethods(head Head) []string {
	var lists []string
	for name, values := range head.Header {
		if slices.Contains(methodHeaders, foldHeader(name)) {
			lists = append(lists, values...)
		}
	}
	for parameter := range strings.FieldsFuncSeq(head.Query, func(r rune) bool { return r == '&' || r == ';' }) {
		decoded, _ := url.QueryUnescape(parameter)
		if key, value, _ := strings.Cut(decoded, "="); isMethodParameter(key) {
			lists = append(lists, value)
		}
	}

	isSeparator := func(r rune) bool { return r == ',' || r <= ' ' }
	methods := strings.FieldsFunc(strings.ToUpper(strings.Join(lists, ",")), isSeparator)
	slices.Sort(methods)
	return slices.Compact(methods)
}

// isMethodParameter reports whether a query's key is _method. PHP drops the spaces at the start of a key, and reads a dot
// as an underscore.
func isMethodParameter(key string) bool {
	key = strings.ToLower(strings.TrimLeft(key, " "))
	return key == "_method" || key == ".method"
}
