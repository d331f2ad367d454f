package proxy

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/inspect"
	"github.com/bulkhead-runtime/bulkhead/internal/network/intercept"
)

// This file connects package intercept to the proxy's sockets, rules and gateway.

const (
	// memoryPerInterception is like memoryPerConnection, for one that has the buffers of TLS and HTTP on both sides.
	memoryPerInterception = 512 << 10
	// secretTimeout is how long a request waits for a secret's file, which may be on a network filesystem.
	secretTimeout = 5 * time.Second
)

var errNoAuthority = errors.New("the sandbox has secrets or HTTP rules, and no CA")

// prepareInterceptor loads the host's root certificates, which the proxy cannot do once it is in its jail.
func (p *proxy) prepareInterceptor() error {
	// net/http logs the start of a response that it did not expect, which can have a secret in it.
	log.SetOutput(io.Discard)

	rules := p.config.Rules
	if rules.Keys == nil {
		// secretsFD stays open. A socket that took its number could not connect, since the jail takes it for an inherited one.
		_, err := p.updateInterceptor(rules)
		return err
	}

	roots, err := x509.SystemCertPool()
	if err != nil {
		return fmt.Errorf("load the host's root certificates: %w", err)
	}
	gateway := ipc.NewClient[SecretRequest, string](os.NewFile(secretsFD, "gateway"))
	p.exchanges = newExchangeReporter(p.reporter)
	p.interceptor, err = intercept.New(intercept.Config{
		Authority:   rules.Keys.Authority,
		SystemRoots: roots,
		ReadSecret: func(ctx context.Context, name string) (string, error) {
			ctx, cancel := context.WithTimeout(ctx, secretTimeout)
			defer cancel()
			return gateway.Call(ctx, SecretRequest{Name: name})
		},
		Report:      p.exchanges.report,
		MemoryLimit: p.config.MemoryLimit,
	})
	if err != nil {
		return err
	}
	_, err = p.updateInterceptor(rules)
	return err
}

// updateInterceptor returns the number of requests that the rules have ended.
func (p *proxy) updateInterceptor(rules egress.Rules) (ended int, err error) {
	switch {
	case p.interceptor != nil && rules.Keys != nil:
		return p.interceptor.Update(rules.Network, rules.Keys), nil
	case p.interceptor != nil || rules.Intercepts():
		return 0, errNoAuthority
	default:
		return 0, nil
	}
}

// intercept serves a connection until it ends.
func (c *connection) intercept(opening inspect.Opening) {
	r := c.relay
	port := c.destination.Address.Port()
	if claim := (inspect.Claim{Host: opening.ServerName, Port: port}); opening.IsTLS && !c.allows(claim) {
		c.refuse(opening.Refuse("the server name in TLS is not allowed", &claim))
		return
	}
	defer c.abort()

	if limit, ok := r.addInterception(); !ok {
		r.reportFailure(c.destination, fmt.Sprintf("the sandbox has %d terminated connections open, which is its limit", limit))
		return
	}
	defer r.removeInterception()

	r.interceptor.Serve(c.lifetime, intercept.Connection{
		Client:     r.batches.wrap(c.client, c.upload.window, opening.Data, abandonedUploadTimeout),
		Server:     r.batches.wrap(c.server, c.download.window, nil, lastWordsTimeout),
		Dial:       c.dialAgain,
		ServerName: opening.ServerName,
		Port:       port,
		Allows:     c.allowsHost,
		Forward:    c.inspection.Forward,
	})
}

// allowsHost decides the Host of a request without TLS, and remembers it for when the rules change.
func (c *connection) allowsHost(host string) egress.Verdict {
	if !c.leadsTo(host) {
		if !c.relay.current.Load().AuditHTTP {
			return egress.Verdict{Reason: reasonOtherName}
		}
		c.reportWouldBlock(host, reasonOtherName)
	}
	if !c.allows(inspect.Claim{Host: host, Port: c.destination.Address.Port()}) {
		return egress.Verdict{Reason: "no entry covers it"}
	}
	return egress.Verdict{Allowed: true}
}

func (r *relay) addInterception() (limit int, ok bool) {
	limit = r.limit
	if memory := r.config.MemoryLimit; memory > 0 {
		limit = min(limit, int(memory/memoryPerInterception))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.intercepted >= limit {
		return limit, false
	}
	r.intercepted++
	return limit, true
}

func (r *relay) removeInterception() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.intercepted--
}

// dialAgain makes another connection to the server, in place of one that the server has closed.
func (c *connection) dialAgain(ctx context.Context) (net.Conn, error) {
	if err := c.lifetime.Err(); err != nil {
		return nil, err
	}
	conn, forward, err := c.dialServer(ctx, c.relay.current.Load())
	if err != nil {
		return nil, causeOf(err)
	}
	if (forward == nil) != (c.inspection.Forward == nil) {
		reset(conn)
		return nil, errors.New("network.proxy has changed")
	}
	socket, _ := conn.SyscallConn() // It fails only for a nil connection.
	return c.relay.batches.wrap(conn, c.relay.windows.open(socket), nil, lastWordsTimeout), nil
}

// host returns the server that the client has asked for last, or else what it connected to.
func (c *connection) host() string {
	c.relay.mu.Lock()
	defer c.relay.mu.Unlock()
	switch {
	case len(c.claims) > 0:
		return c.claims[len(c.claims)-1].Host
	case c.destination.name != "":
		return c.destination.name
	default:
		return c.destination.Address.Addr().String()
	}
}
