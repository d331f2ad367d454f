package intercept

import (
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/httprule"
)

// These are the rules that hold for every terminated host, in audit mode too.
const (
	ruleHost   = "host"
	ruleTunnel = "tunnel"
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

// serverOf returns the server that a request is for. isOwnPort is false if its authority has a port other than the
// connection's.
func serverOf(request *http.Request, port uint16) (server egress.Target, isOwnPort bool) {
	authority := url.URL{Host: request.Host}
	server = egress.Target{Name: strings.TrimSuffix(strings.ToLower(authority.Hostname()), "."), Port: port}
	return server, authority.Port() == "" || authority.Port() == strconv.Itoa(int(port))
}

// pathOf returns a request's path as the client spelled it.
func pathOf(request *http.Request) string {
	target, _, _ := strings.Cut(request.RequestURI, "?")
	if _, rest, isAbsolute := strings.Cut(target, "://"); isAbsolute && !strings.HasPrefix(target, "/") {
		_, path, _ := strings.Cut(rest, "/")
		return "/" + path
	}
	return target
}

// checkTarget refuses a request that is not for the server that its connection is to. A front end that serves many hosts
// would otherwise pass it, and its credentials, to another of them.
func (x *exchange) checkTarget() httprule.Verdict {
	refuse := func(rule, reason string) httprule.Verdict { return httprule.Verdict{Rule: rule, Reason: reason} }
	named, isOwnPort := serverOf(x.request, x.Port)
	switch {
	case strings.EqualFold(x.request.Method, http.MethodConnect):
		return refuse(ruleTunnel, "CONNECT would open a tunnel that no rule could be applied to")
	case !strings.HasPrefix(x.path, "/") && x.path != "*":
		return refuse(ruleHost, "its target is not a path")
	case x.Forward != nil && strings.EqualFold(x.request.Method, http.MethodTrace):
		return refuse(ruleTunnel, "TRACE cannot be sent through network.proxy to this port")
	case !isOwnPort:
		return refuse(ruleHost, "its Host has another port than the one that it connected to")
	case x.ServerName != "" && named.Name != x.ServerName:
		return refuse(ruleHost, "its Host, "+strconv.Quote(truncate(named.Name))+", is not the server name in TLS")
	case x.ServerName == "":
		if verdict := x.Allows(named.Name); !verdict.Allowed {
			return refuse(ruleHost, "the egress policy does not allow its Host here: "+verdict.Reason)
		}
	}
	return httprule.Verdict{Allowed: true}
}

// judge applies the HTTP rules. It reads nothing that changes once the request has been admitted.
func (x *exchange) judge(s *settings) httprule.Verdict {
	rules, found := httprule.For(s.HTTP, x.server)
	if !found {
		return httprule.Verdict{Allowed: true}
	}

	verdict := x.judgeHead(rules)
	if !verdict.Allowed || !rules.LimitsTools() {
		return verdict
	}
	if byTools := x.judgeTools(rules); !byTools.Allowed || byTools.Rule != "" {
		return byTools
	}
	return verdict
}

func (x *exchange) judgeHead(rules httprule.Rules) httprule.Verdict {
	verdict := rules.Request(x.request.Method, x.path)
	if !verdict.Allowed {
		return verdict
	}

	for name := range x.request.Header {
		folded := foldHeader(name)
		isDisguised := strings.Contains(name, "_") && slices.Contains(framingHeaders, folded)
		if isDisguised || slices.Contains(routingHeaders, folded) {
			return httprule.Verdict{Rule: rules.Setting(), Reason: rules.Setting() + " cannot judge a request with the header " +
				name + ", by which a server may read it differently"}
		}
	}
	for _, method := range overridingMethods(x.request) {
		if overridden := rules.Request(method, x.path); !overridden.Allowed {
			overridden.Reason = "it asks to be taken for " + strconv.Quote(truncate(method)) + ", and " + overridden.Reason
			return overridden
		}
	}
	return verdict
}

// foldHeader spells a header's name as servers that follow CGI see it, for which an underscore is a hyphen.
func foldHeader(name string) string {
	return strings.ReplaceAll(strings.ToLower(name), "_", "-")
}

// overridingMethods returns the distinct methods that a request asks to be taken for, in a header or in its query.
func overridingMethods(request *http.Request) []string {
	var lists []string
	for name, values := range request.Header {
		if slices.Contains(methodHeaders, foldHeader(name)) {
			lists = append(lists, values...)
		}
	}
	for parameter := range strings.FieldsFuncSeq(request.URL.RawQuery, func(r rune) bool { return r == '&' || r == ';' }) {
		decoded, _ := url.QueryUnescape(parameter)
		if key, value, _ := strings.Cut(decoded, "="); strings.EqualFold(key, "_method") {
			lists = append(lists, value)
		}
	}

	isSeparator := func(r rune) bool { return r == ',' || r <= ' ' }
	methods := strings.FieldsFunc(strings.ToUpper(strings.Join(lists, ",")), isSeparator)
	slices.Sort(methods)
	return slices.Compact(methods)
}

// mayGoOn reports whether a request in progress would also have passed, with the same secrets, under new settings.
func (x *exchange) mayGoOn(s *settings) bool {
	for _, used := range x.credentials {
		stillHolds := func(c credential) bool { return c.placeholder == used.placeholder && c.isFor(x.server) }
		if !slices.ContainsFunc(s.credentials, stillHolds) {
			return false
		}
	}
	return s.AuditHTTP || x.judge(s).Allowed
}
