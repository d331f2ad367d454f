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

	verdict := rules.Head(httprule.Head{
		Method: x.request.Method,
		Path:   x.path,
		Query:  x.request.URL.RawQuery,
		Header: x.request.Header,
	})
	if !verdict.Allowed || !rules.LimitsTools() {
		return verdict
	}
	if byTools := x.judgeTools(rules); !byTools.Allowed || byTools.Rule != "" {
		return byTools
	}
	return verdict
}

// keepsCredentials reports whether a request in progress would have been given the same secrets under new settings.
func (x *exchange) keepsCredentials(s *settings) bool {
	for _, used := range x.credentials {
		stillHolds := func(c credential) bool { return c.placeholder == used.placeholder && c.isFor(x.server) }
		if !slices.ContainsFunc(s.credentials, stillHolds) {
			return false
		}
	}
	return true
}
