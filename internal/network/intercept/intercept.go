// Package intercept serves a sandbox's connections to the hosts that its secrets and HTTP rules name.
//
// It terminates TLS with a certificate from the sandbox's CA (session.go, certificates.go), and verifies the server itself
// (upstream.go). net/http parses each request and writes it out again, so the server gets exactly what was judged. On the way:
//
//   - the request is held to the HTTP rules (judge.go, tools.go);
//   - placeholders in its credential headers are replaced (credentials.go);
//   - the values are masked in the response (response.go, encoding.go, websocket.go).
//
// It runs in the proxy's jail, within a part of the sandbox's memory limit (memory.go), and opens no file and no
// socket of its own.
package intercept

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"reflect"
	"slices"
	"sync"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/inspect"
	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Config is what does not change while a sandbox runs.
type Config struct {
	Authority secret.Authority
	// SystemRoots are the host's root certificates.
	SystemRoots *x509.CertPool
	// ReadSecret returns what the file of the secret with the given name has now.
	ReadSecret func(ctx context.Context, name string) (string, error)
	// Report is given each record for the audit log. It must not block.
	Report func(network.Exchange)
	// MemoryLimit is the limit in bytes that the proxy's memory counts toward, or 0 if there is none.
	MemoryLimit int64
}

// Interceptor serves one sandbox. It is safe for concurrent use.
type Interceptor struct {
	config       Config
	certificates *issuer
	values       *valueStore
	memory       *memory

	// mu guards the fields below.
	mu      sync.Mutex
	current *settings
	// active has the requests that have been admitted, and whose responses have not ended.
	active map[*exchange]struct{}
}

// settings are a sandbox's rules, prepared for use. They do not change.
type settings struct {
	policy.Network
	credentials []credential
	// roots is the same pointer for as long as network.ca_file has the same content, which is extraRoots.
	roots      *x509.CertPool
	extraRoots []byte
}

// New returns an Interceptor with no rules.
func New(config Config) (*Interceptor, error) {
	certificates, err := newIssuer(config.Authority)
	if err != nil {
		return nil, fmt.Errorf("load the sandbox's CA: %w", err)
	}
	return &Interceptor{
		config:       config,
		certificates: certificates,
		values:       newValueStore(config.ReadSecret),
		memory:       newMemory(config.MemoryLimit),
		current:      &settings{roots: config.SystemRoots},
		active:       map[*exchange]struct{}{},
	}, nil
}

// Update replaces the rules. It ends the requests in progress that they would not have let pass, and returns their number.
// Other requests, such as event streams and WebSockets, go on. Calls must not overlap.
func (i *Interceptor) Update(rules policy.Network, keys *secret.Keys) (ended int) {
	earlier := i.settings()
	s := &settings{Network: rules, credentials: credentialsOf(rules.Secrets, keys), roots: earlier.roots, extraRoots: keys.Roots}
	if !bytes.Equal(s.extraRoots, earlier.extraRoots) {
		s.roots = i.config.SystemRoots.Clone()
		s.roots.AppendCertsFromPEM(s.extraRoots)
	}
	hasSameRules := s.AuditHTTP == earlier.AuditHTTP && reflect.DeepEqual(s.HTTP, earlier.HTTP)
	i.values.update(s.credentials)

	i.mu.Lock()
	defer i.mu.Unlock()
	i.current = s
	for x := range i.active {
		if !x.keepsCredentials(s) || (!hasSameRules && !s.AuditHTTP && !x.judge(s).Allowed) {
			x.cancel()
			delete(i.active, x)
			ended++
		}
	}
	return ended
}

func (i *Interceptor) settings() *settings {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.current
}

// admit judges a request under the rules in force. If it passes, every later Update reviews it, until release is called.
func (i *Interceptor) admit(x *exchange) (passes bool) {
	for {
		x.settings = i.settings()
		x.verdict = x.judge(x.settings)
		if !x.verdict.Allowed && !x.settings.AuditHTTP {
			return false
		}
		x.credentials = x.credentialsIn(x.settings)
		if i.register(x) {
			return true
		}
	}
}

// register fails if the rules have changed since the request was judged.
func (i *Interceptor) register(x *exchange) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	if x.settings != i.current {
		return false
	}
	i.active[x] = struct{}{}
	return true
}

func (i *Interceptor) release(x *exchange) {
	i.mu.Lock()
	defer i.mu.Unlock()
	delete(i.active, x)
}

// Connection is one of the sandbox's connections, and the one that has been made to the server for it.
type Connection struct {
	// Client and Server have had nothing read from them or written to them.
	Client, Server net.Conn
	// Dial connects to the same server again, for when it has closed its connection and the client has not.
	Dial func(context.Context) (net.Conn, error)

	// ServerName is the SNI in lower case, which the egress rules allow. It is empty if the client does not use TLS.
	ServerName string
	Port       uint16

	// The fields below are for a client that does not use TLS.

	// Allows decides the host of each request by the egress rules.
	Allows func(host string) egress.Verdict
	// Forward, if set, means that the other end is an HTTP proxy in place of the server.
	Forward *inspect.ForwardProxy
}

// hasSecretFor reports whether a server is one of any secret's hosts.
func (s *settings) hasSecretFor(server egress.Target) bool {
	return slices.ContainsFunc(s.Secrets, func(entry policy.Secret) bool { return egress.AnyCovers(entry.Hosts, server) })
}
