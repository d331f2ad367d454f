package policy

// Secret is one [[profiles.NAME.secrets]] table. It never holds the value.
type Secret struct {
	// Env is the variable in which the workload finds a placeholder. It is also the secret's name, unique in its profile.
	Env string `json:"env"`
	// Hosts are the only servers that get the value. Each is a name or a wildcard, and never an address.
	Hosts []Destination `json:"hosts"`
	// File is the host path of the value. If it is empty, the value is what the client put in Env.
	File string `json:"file,omitempty"`
	// Headers are the request headers that the value may go into, in lower case. Nil means the usual credential headers.
	Headers []string `json:"headers,omitempty"`
}

// HTTPRule is one [[profiles.NAME.http]] table. Where several name a host, their lists are joined.
type HTTPRule struct {
	// Hosts are as in Secret.
	Hosts []Destination `json:"hosts"`
	// Allow has the requests that pass. Nil allows every request, and an empty list allows none.
	Allow []RequestPattern `json:"allow,omitzero"`
	// Deny wins over Allow.
	Deny []RequestPattern `json:"deny,omitempty"`
	// MCPTools has the tools that may be called, where * stands for any text. Nil leaves MCP alone, and an empty list
	// allows no tool.
	MCPTools []string `json:"mcp_tools,omitzero"`
}

// RequestPattern is one entry of an HTTPRule's allow or deny.
type RequestPattern struct {
	// Method is in upper case, or is * for every method.
	Method string `json:"method"`
	// Path starts with a slash, and is percent-encoded as the policy has it. A * stands for any text within one segment,
	// and a segment ** for any number of segments.
	Path string `json:"path"`
}

// String returns the entry as a policy would have it.
func (p RequestPattern) String() string { return p.Method + " " + p.Path }

// Intercepts reports whether TLS is terminated for any host.
func (n *Network) Intercepts() bool { return len(n.Secrets) > 0 || len(n.HTTP) > 0 }
