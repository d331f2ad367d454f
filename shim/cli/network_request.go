package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/httprule"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// This file has the part of network check that concerns secrets and HTTP rules.

// httpQuestion is the request that network check is asked about.
type httpQuestion struct {
	// scheme, path and query are empty if the destination is not a URL.
	scheme, path, query string
	method, tool        string
}

// newHTTPQuestion takes the values of --method and --tool, which may be empty.
func newHTTPQuestion(destination, method, tool string) (httpQuestion, error) {
	q := httpQuestion{method: cmp.Or(strings.ToUpper(method), "GET"), tool: tool}
	if method == "" && tool != "" {
		q.method = "POST" // MCP's streamable HTTP transport sends each call in a POST.
	}
	if strings.Contains(destination, "://") {
		q.scheme, _, q.path = splitURL(destination)
		beforeFragment, _, _ := strings.Cut(destination, "#")
		_, q.query, _ = strings.Cut(beforeFragment, "?")
	}

	switch {
	case strings.Trim(q.method, "ABCDEFGHIJKLMNOPQRSTUVWXYZ-") != "":
		return q, fmt.Errorf("%q is not an HTTP method; write one like --method POST", method)
	case (method != "" || tool != "") && !q.isHTTP():
		return q, errors.New("--method and --tool need an HTTP URL, such as https://example.com/path")
	default:
		return q, nil
	}
}

func (q httpQuestion) isHTTP() bool {
	return slices.Contains([]string{"http", "https", "ws", "wss"}, q.scheme)
}

func (q httpQuestion) head() httprule.Head {
	head := httprule.Head{Method: q.method, Path: q.path, Query: q.query}
	if q.scheme == "ws" || q.scheme == "wss" {
		head.Header = map[string][]string{"Upgrade": {"websocket"}}
	}
	return head
}

// usesTLS takes a destination that is not a URL for HTTPS.
func (q httpQuestion) usesTLS() bool {
	return q.scheme == "" || q.scheme == "https" || q.scheme == "wss"
}

// requestReport is the part of the output of network check --json that says what the proxy does with the connection.
type requestReport struct {
	// Terminated is whether the proxy terminates the connection's TLS.
	Terminated bool `json:"terminated"`
	// Secrets has the names of the secrets whose placeholders would be replaced.
	Secrets []string `json:"secrets"`
	// Method, Path and Tool are set if HTTP rules judged a request, and Rule if one of their settings decided.
	Method string `json:"method,omitempty"`
	Path   string `json:"path,omitempty"`
	Tool   string `json:"tool,omitempty"`
	Rule   string `json:"rule,omitempty"`
	// WouldBlock is set if only audit mode lets the request pass.
	WouldBlock bool `json:"would_block,omitempty"`

	// notes are for the text output.
	notes []string
}

// judgeRequest adds to the report of an allowed connection what the proxy would do with it. where ends each fix, and says
// where to make the change.
func (r *verdictReport) judgeRequest(settings *policy.Network, target egress.Target, q httpQuestion, where string) {
	if !r.Allowed || !settings.Intercepts() {
		return
	}
	var secrets []string
	for _, secret := range settings.Secrets {
		if egress.AnyCovers(secret.Hosts, target) {
			secrets = append(secrets, secret.Env)
		}
	}
	rules, isRuled := httprule.For(settings.HTTP, target)
	r.Terminated = q.usesTLS() && (isRuled || len(secrets) > 0)

	switch {
	case q.method == "CONNECT" && (isRuled || r.Terminated):
		r.block("CONNECT would open a tunnel that no rule could be applied to", false)
		r.Rule = "tunnel"
	case target.Name == "" && len(settings.HTTP) > 0:
		r.notes = append(r.notes, "it is blocked all the same if a host that http rules name has this address and port; "+
			"check that host by its name")
	case !isRuled:
	case q.isHTTP():
		r.applyHTTPRules(rules, q, settings.AuditHTTP, where)
	case q.scheme == "":
		r.notes = append(r.notes, "http rules judge each request to it; give a URL to check one")
	default:
		r.block("http rules name this port, so only HTTP and HTTPS may use it", settings.AuditHTTP)
	}

	if r.Terminated {
		r.notes = append(r.notes, "its TLS is terminated")
	} else if q.usesTLS() {
		r.notes = append(r.notes, "its TLS is not terminated, because no secret or http table names it")
	}
	switch {
	case len(secrets) == 0 || !r.Allowed:
	case r.Terminated:
		r.Secrets = secrets
		r.notes = append(r.notes, "it can get the real value of "+strings.Join(secrets, ", "))
	default:
		r.notes = append(r.notes, "it gets no secret, because those are sent only over HTTPS")
	}
}

// applyHTTPRules judges the method and the path, and then the tool.
func (r *verdictReport) applyHTTPRules(rules httprule.Rules, q httpQuestion, auditOnly bool, where string) {
	verdict := rules.Head(q.head())
	// No entry for the request's own method or tool helps against a method override or a WebSocket.
	hasFix := verdict == rules.Request(q.method, q.path) || verdict.Allowed
	if verdict.Allowed && q.tool != "" && rules.LimitsTools() {
		verdict = rules.Tool(q.tool)
	}
	r.Method = q.method
	r.Path = q.path
	r.Tool = q.tool
	r.Rule = verdict.Rule
	r.notes = append(r.notes, "the connection is allowed: "+r.Reason)

	if verdict.Allowed {
		r.Reason = verdict.Reason
		if q.tool == "" && rules.LimitsTools() {
			r.notes = append(r.notes, "mcp_tools limits the tools that it may call; check one with --tool")
		}
		return
	}
	r.block(verdict.Reason, auditOnly)
	if fix := requestFix(verdict, q); fix != "" && hasFix {
		r.Fixes = append(r.Fixes, fix+" in the http table for "+r.Destination+where)
	}
}

func (r *verdictReport) block(reason string, auditOnly bool) {
	r.Allowed = auditOnly
	r.WouldBlock = auditOnly
	r.Reason = reason
}

// requestFix returns the change to an http table that lifts a denial, or "" if it knows of none.
func requestFix(verdict httprule.Verdict, q httpQuestion) string {
	if entry, denied := strings.CutPrefix(verdict.Rule, httprule.RuleDeny+" "); denied {
		return fmt.Sprintf("remove %q from deny", entry)
	}
	if verdict.Rule == httprule.RuleTools {
		return fmt.Sprintf("add %q to mcp_tools", q.tool)
	}

	// No entry helps a path that is ambiguous, and in an entry an asterisk or a brace would not stand for itself.
	entry := policy.RequestPattern{Method: q.method, Path: q.path}
	host := policy.Destination{Name: "example.com"}
	table := policy.HTTPRule{Hosts: []policy.Destination{host}, Allow: []policy.RequestPattern{entry}}
	rules, _ := httprule.For([]policy.HTTPRule{table}, egress.Target{Name: host.Name})
	isLiteral := !strings.ContainsAny(q.path, "*{}") && !strings.Contains(strings.ToUpper(q.path), "%2A")
	if !isLiteral || !rules.Request(q.method, q.path).Allowed {
		return ""
	}
	return fmt.Sprintf("add %q to allow", entry)
}

// subject returns the destination, or the request if one was judged.
func (r *verdictReport) subject() string {
	switch {
	case r.Method == "":
		return r.Destination
	case r.Tool == "":
		return r.Method + " " + r.Destination + r.Path
	default:
		return "a call of " + r.Tool + " by " + r.Method + " " + r.Destination + r.Path
	}
}
