package cli

import (
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// This file has the form in which check and network show print a profile's secrets and http tables.

// shownSecret has no value, placeholder or file.
type shownSecret struct {
	Env   string   `json:"env"`
	Hosts []string `json:"hosts"`
}

func showSecrets(secrets []policy.Secret) []shownSecret {
	var shown []shownSecret
	for _, secret := range secrets {
		shown = append(shown, shownSecret{Env: secret.Env, Hosts: formatDestinations(secret.Hosts)})
	}
	return shown
}

func (s shownSecret) describe() string {
	return printable(s.Env) + ", for " + strings.Join(s.Hosts, ", ")
}

// shownHTTPRule leaves out a list that is not set, and keeps one that is empty, since that allows nothing.
type shownHTTPRule struct {
	Hosts    []string `json:"hosts"`
	Allow    []string `json:"allow,omitzero"`
	Deny     []string `json:"deny,omitzero"`
	MCPTools []string `json:"mcp_tools,omitzero"`
}

func showHTTPRules(tables []policy.HTTPRule) []shownHTTPRule {
	var shown []shownHTTPRule
	for _, table := range tables {
		shown = append(shown, shownHTTPRule{
			Hosts:    formatDestinations(table.Hosts),
			Allow:    formatPatterns(table.Allow),
			Deny:     formatPatterns(table.Deny),
			MCPTools: table.MCPTools,
		})
	}
	return shown
}

func formatPatterns(patterns []policy.RequestPattern) []string {
	if patterns == nil {
		return nil
	}
	texts := make([]string, len(patterns))
	for i, pattern := range patterns {
		texts[i] = pattern.String()
	}
	return texts
}

// lines returns a line for each list that is set.
func (r shownHTTPRule) lines() []string {
	var lines []string
	add := func(key string, entries []string) {
		if entries != nil {
			lines = append(lines, strings.Join(r.Hosts, ", ")+" has "+key+" = ["+strings.Join(quoteAll(entries), ", ")+"]")
		}
	}
	add("allow", r.Allow)
	add("deny", r.Deny)
	add("mcp_tools", r.MCPTools)
	return lines
}
