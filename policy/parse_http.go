package policy

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// maxHTTPTables bounds a profile's http tables.
	maxHTTPTables = 256
	// maxHTTPEntries bounds the allow, deny and mcp_tools of all of a profile's tables, since the tables that name one
	// host are joined, and each request is matched against the result.
	maxHTTPEntries = 4096
	// maxRequestPatternSize bounds an entry of allow or deny, in bytes.
	maxRequestPatternSize = 1024
)

// httpRules reads a profile's [[profiles.NAME.http]] tables.
func (d *decoder) httpRules(p *profile, list *node) {
	entries := 0
	for _, table := range d.tables(p, list, maxHTTPTables) {
		rule := d.httpRule(table)
		entries += len(rule.Allow) + len(rule.Deny) + len(rule.MCPTools)
		if entries > maxHTTPEntries {
			d.fail(table, "the http tables of profile %s have more than %d entries in allow, deny and mcp_tools; "+
				"merge them with *", p.Name, maxHTTPEntries)
			return
		}
		p.HTTP = append(p.HTTP, rule)
		p.httpLines = append(p.httpLines, table.Line)
	}
}

func (d *decoder) httpRule(table *node) HTTPRule {
	before := len(d.problems)
	f := d.fields(table, "hosts", "allow", "deny", "mcp_tools")
	keysAreKnown := len(d.problems) == before

	rule := HTTPRule{
		Hosts:    d.hosts(table, f["hosts"]),
		Allow:    parseAllowList(d, f["allow"], parseRequestPattern),
		Deny:     parseEach(d, f["deny"], parseRequestPattern),
		MCPTools: parseAllowList(d, f["mcp_tools"], parseToolPattern),
	}
	if keysAreKnown && rule.Allow == nil && rule.Deny == nil && rule.MCPTools == nil {
		d.fail(table, "this http table limits nothing; give it allow, deny or mcp_tools, such as allow = ['GET /**']")
	}
	return rule
}

// checkInterceptedEgress refuses secrets and http tables that the profile's egress mode cannot carry. Audit mode and
// learn relax the mode for a while, so it is the declared one that counts.
func (d *decoder) checkInterceptedEgress(p *profile, secrets, http *node) {
	if mode := p.declaredEgress(); len(p.Secrets) > 0 && mode != EgressPublic && mode != EgressAllowlist {
		d.fail(secrets, "secrets cannot be used in profile %s, where egress is %s; "+
			"set network.egress to public or allowlist", p.Name, mode)
	}
	if mode := max(p.Egress, floorsOf(p.Traits).egress); len(p.HTTP) > 0 && mode != EgressAllowlist {
		d.fail(http, "http rules cannot be enforced in profile %s, where egress is %s; "+
			"set network.egress to allowlist, and list their hosts in network.allow", p.Name, mode)
	}
}

// Each error of these parsers is the rest of a sentence that starts with the value.

// parseRequestPattern reads "METHOD /path".
func parseRequestPattern(s string) (RequestPattern, error) {
	if len(s) > maxRequestPatternSize {
		return RequestPattern{}, fmt.Errorf("is longer than the limit of %d bytes; shorten it with *", maxRequestPatternSize)
	}
	words := strings.Fields(s)
	switch {
	case len(words) > 2 && strings.HasPrefix(words[1], "/"):
		return RequestPattern{}, errors.New("has a space in its path; write %20 for it, and one entry for each path")
	case len(words) != 2:
		return RequestPattern{}, errors.New("is not a method and a path; write one like 'GET /v1/**', or '* /v1/**' " +
			"for every method")
	}

	method := strings.ToUpper(words[0])
	if method == "ANY" || method == "ALL" || (method != "*" && !consistsOf(words[0], asciiLetters+"-")) {
		return RequestPattern{}, errors.New("does not start with one method; " +
			"write an entry for each method, or * for every method")
	}
	if err := checkPathPattern(words[1]); err != nil {
		return RequestPattern{}, err
	}
	return RequestPattern{Method: method, Path: words[1]}, nil
}

// checkPathPattern refuses a pattern that would not match what it seems to. Paths are compared once they are decoded.
func checkPathPattern(pattern string) error {
	decoded, err := url.PathUnescape(pattern)
	switch {
	case !strings.HasPrefix(pattern, "/"):
		return errors.New("has a path that does not start with a slash; write one like /v1/**, with no scheme or host")
	case strings.ContainsAny(pattern, "?#"):
		return errors.New("has a query or a fragment, and only the path is matched; remove the ? or # and what follows it")
	case strings.ContainsAny(pattern, "{}"):
		return errors.New("has braces; write * for a segment that varies, and an entry for each alternative")
	case err != nil:
		return errors.New("has a % that starts no escape; write %25 for a percent sign")
	case strings.Count(decoded, "*") != strings.Count(pattern, "*"):
		return errors.New("has %2A, and a literal asterisk cannot be told from a wildcard; write *")
	case !utf8.ValidString(decoded) || strings.ContainsFunc(decoded, unicode.IsControl) || strings.Contains(decoded, `\`):
		return errors.New("has a backslash, a control character or bytes that are not UTF-8, " +
			"and a request with those is always refused; remove them")
	case strings.ContainsFunc(pattern, func(r rune) bool { return !unicode.IsPrint(r) }):
		return errors.New("has an invisible character; retype it, or percent-encode that character")
	case strings.Contains(decoded, "//"):
		return errors.New("has an empty segment; remove one of the two slashes")
	case slices.ContainsFunc(strings.Split(decoded, "/"), isDotSegment):
		return errors.New("has a segment of dots; write the path without it, or ** for any number of segments")
	case slices.ContainsFunc(strings.Split(pattern, "/"), hasMisplacedDoubleStar):
		return errors.New("has ** inside a segment; write * for any text within a segment, or /** for any segments after it")
	}
	return nil
}

func isDotSegment(segment string) bool { return consistsOf(segment, ". ") }

func hasMisplacedDoubleStar(segment string) bool {
	return segment != "**" && strings.Contains(segment, "**")
}

// parseToolPattern reads an entry of mcp_tools.
func parseToolPattern(s string) (string, error) {
	switch {
	case s == "" || strings.Contains(s, ",") || strings.ContainsFunc(s, unicode.IsControl):
		return "", errors.New("is not a tool's name; write an entry for each tool, like get_issue or search_*")
	case len(s) > maxNameSize:
		return "", fmt.Errorf("is longer than the limit of %d bytes; shorten it with *", maxNameSize)
	}
	return s, nil
}
