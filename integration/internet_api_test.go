package integration

import (
	"compress/gzip"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/integration/testca"
)

// These are the addresses of the stand-in APIs that tests name. apiHosts has them all.
const (
	apiAddress = "203.0.113.60"
	gitAddress = "203.0.113.61"
	// plainAPIAddress belongs to plain.test, which no profile gives a secret or a rule.
	plainAPIAddress = "203.0.113.63"
)

// apiIssuer is the common name of the stand-in APIs' CA.
const apiIssuer = "Stand-in API CA"

// apiHosts maps the name of each stand-in API to its address. The names exist only in the fake internet.
var apiHosts = map[string]string{
	"api.test": apiAddress,
	"git.test": gitAddress,
	// pages.test is another virtual host of git.test's server.
	"pages.test": gitAddress,
	"mcp.test":   "203.0.113.62",
	"plain.test": plainAPIAddress,
	// http1.api.test does not offer HTTP/2. The other three have a certificate that is bad in the way that the name says.
	"http1.api.test":     "203.0.113.64",
	"misnamed.api.test":  "203.0.113.64",
	"expired.api.test":   "203.0.113.64",
	"untrusted.api.test": "203.0.113.64",

	"registry.test":      "203.0.113.65",
	"api.anthropic.com":  "203.0.113.66",
	"api.openai.com":     "203.0.113.67",
	"github.com":         "203.0.113.68",
	"api.github.com":     "203.0.113.69",
	"registry.npmjs.org": "203.0.113.70",
}

func apiAddresses() []string { return slices.Compact(slices.Sorted(maps.Values(apiHosts))) }

func apiZone() (records []string) {
	for name, address := range apiHosts {
		records = append(records, name+". A "+address)
	}
	return records
}

// apiServers are the stand-ins for the servers that get secrets and have HTTP rules. They are the fake internet's web
// servers at the addresses in apiHosts: HTTP/1.1 and HTTP/2 on ports 443 and 8443, and without TLS on 80 and 8080.
//
// Every name serves /echo, and answers any other path with "ok" unless a test has added a handler for it.
type apiServers struct {
	inet *fakeInternet
	ca   *testca.CA
	// caFile has the CA's certificate, for network.ca_file. Nothing else is in its directory.
	caFile string
	// mux takes a test's own handlers, with patterns such as "POST api.test/v1/messages".
	mux *http.ServeMux

	mu       sync.Mutex
	requests []apiRequest
}

// apiRequest is what a stand-in API was sent.
type apiRequest struct {
	// target is the request target as it was sent, with its query.
	method, target, host string
	// proto is HTTP/1.1 or HTTP/2.0.
	proto string
	// authorization and apiKey are the values of Authorization and X-Api-Key.
	authorization, apiKey string
	header                http.Header
}

// String returns the request in the form "GET api.test/path?query".
func (r apiRequest) String() string { return r.method + " " + r.host + r.target }

func newAPIServers(inet *fakeInternet) *apiServers {
	api := &apiServers{inet: inet, ca: must(testca.New(apiIssuer)), mux: http.NewServeMux()}
	api.caFile = writeFile(inet.t, inet.t.TempDir()+"/api-ca.pem", api.ca.PEM())
	api.mux.HandleFunc("/echo", echoCredentials)
	return api
}

func isAPIAddress(local net.Addr) bool {
	address, _, _ := net.SplitHostPort(local.String())
	return slices.Contains(apiAddresses(), address)
}

// tlsConfig is the web servers' GetConfigForClient. It returns nil for an address that is not a stand-in API's.
func (api *apiServers) tlsConfig(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	if !isAPIAddress(hello.Conn.LocalAddr()) {
		return nil, nil
	}
	config := &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	if hello.ServerName == "http1.api.test" {
		config.NextProtos = []string{"http/1.1"}
	}
	config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		switch hello.ServerName {
		case "", "misnamed.api.test":
			return api.ca.Issue("elsewhere.test")
		case "expired.api.test":
			return api.ca.IssueExpired(hello.ServerName)
		case "untrusted.api.test":
			return must(testca.New(apiIssuer)).Issue(hello.ServerName)
		default:
			return api.ca.Issue(hello.ServerName)
		}
	}
	return config, nil
}

// before returns a handler that serves the stand-in APIs' addresses, and leaves the others to next.
func (api *apiServers) before(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !isAPIAddress(r.Context().Value(http.LocalAddrContextKey).(net.Addr)) {
			next.ServeHTTP(w, r)
			return
		}

		api.mu.Lock()
		api.requests = append(api.requests, apiRequest{
			method: r.Method, target: r.RequestURI, host: r.Host, proto: r.Proto, header: r.Header.Clone(),
			authorization: r.Header.Get("Authorization"), apiKey: r.Header.Get("X-Api-Key"),
		})
		api.mu.Unlock()

		if _, pattern := api.mux.Handler(r); pattern == "" {
			_, _ = io.Copy(io.Discard, r.Body)
			_, _ = io.WriteString(w, "ok\n")
			return
		}
		api.mux.ServeHTTP(w, r)
	})
}

// take returns the requests since the last call, in the order of their arrival.
func (api *apiServers) take() []apiRequest {
	api.mu.Lock()
	defer api.mu.Unlock()
	requests := api.requests
	api.requests = nil
	return requests
}

// takeLines is like take, but returns each request as text.
func (api *apiServers) takeLines() (lines []string) {
	for _, request := range api.take() {
		lines = append(lines, request.String())
	}
	return lines
}

// echoCredentials sends back Authorization and X-Api-Key, in the header X-Echo and as the first line of the body. The
// request's own body follows. With ?as=base64 that line is in base64, and with ?as=gzip the body is compressed.
func echoCredentials(w http.ResponseWriter, r *http.Request) {
	line := strings.TrimSpace(r.Header.Get("Authorization") + " " + r.Header.Get("X-Api-Key"))
	sent, _ := io.ReadAll(r.Body)

	var body io.Writer = w
	switch r.URL.Query().Get("as") {
	case "base64":
		line = base64.StdEncoding.EncodeToString([]byte(line))
	case "gzip":
		w.Header().Set("Content-Encoding", "gzip")
		compressed := gzip.NewWriter(w)
		defer compressed.Close()
		body = compressed
	}
	w.Header().Set("X-Echo", line)
	_, _ = io.WriteString(body, line+"\n"+string(sent))
}

// profile returns a profile's settings for an allow-list that has every port of every stand-in API. The parts follow
// them: first any more settings, and then tables, such as those of secretTable and httpTable.
func (api *apiServers) profile(parts ...string) string {
	return api.profileAllowing(slices.Sorted(maps.Keys(apiHosts)), parts...)
}

// profileAllowing is like profile, with the given network.allow. It waives mount.protected for withHostPrograms.
func (api *apiServers) profileAllowing(allow []string, parts ...string) string {
	return fmt.Sprintf(`waive = ['mount.protected']
network.egress = 'allowlist'
network.resolvers = [%q]
network.ca_file = %q
network.allow = %s
%s
`, resolverAddress, api.caFile, must(json.Marshal(allow)), strings.Join(parts, "\n"))
}

// secretTable returns a secrets table of the profile that withProfile makes. With no file, the value is the client's.
func secretTable(env, file string, hosts ...string) string {
	table := fmt.Sprintf("[[profiles.test.secrets]]\nenv = %q\nhosts = %s\n", env, must(json.Marshal(hosts)))
	if file != "" {
		table += fmt.Sprintf("file = %q\n", file)
	}
	return table
}

// httpTable returns an http table of the profile that withProfile makes. Each setting is a line of TOML.
func httpTable(host string, settings ...string) string {
	return fmt.Sprintf("[[profiles.test.http]]\nhosts = [%q]\n%s\n", host, strings.Join(settings, "\n"))
}

// startSandbox starts an idle container that is connected to the fake internet. It has this machine's programs and
// /test/probe. Unlike fakeInternet's, it is given no certificate to trust, so that its clients trust what bulkhead adds.
func (api *apiServers) startSandbox(h *host, opts ...oci.SpecOpts) *container {
	h.Helper()
	ns, _ := api.inet.newConnectedNetns(h)
	dir := h.TempDir()
	return h.newContainer(newID(), "exec sleep 10000", ns.spec(), withHostPrograms(), withProbe(h, "/test/probe"),
		bind(writeFile(h, dir+"/resolv.conf", "nameserver "+resolverAddress+"\n"), "/etc/resolv.conf", "ro"),
		bind(writeFile(h, dir+"/hosts", "127.0.0.1 localhost sandbox\n"), "/etc/hosts", "ro"),
		oci.WithHostname("sandbox"), oci.Compose(opts...)).start(nil)
}

// httpRecord is an audit record of the event http.
type httpRecord struct {
	Method, Host, Path, Action, Rule, Detail string
	Port, Status, Dropped                    int
	Secrets, Tools                           []string
	// raw is the record's line of JSON.
	raw string
}

// String returns the record in the form "allowed GET api.test/path 200".
func (r httpRecord) String() string {
	return fmt.Sprintf("%s %s %s%s %d", r.Action, r.Method, r.Host, r.Path, r.Status)
}

// httpRecords returns a container's http records so far.
func (h *host) httpRecords(id string) (found []httpRecord) {
	for line := range strings.Lines(readFile(h.auditLog)) {
		var head struct{ ID, Event string }
		if json.Unmarshal([]byte(line), &head) != nil || head.ID != id || head.Event != "http" {
			continue // The last line may be half written.
		}
		record := httpRecord{raw: line}
		require.NoError(h, json.Unmarshal([]byte(line), &record), line)
		found = append(found, record)
	}
	return found
}

// awaitHTTPRecord returns the container's latest http record whose text starts with prefix. A record may be written
// after the client has its response.
func (c *container) awaitHTTPRecord(prefix string) (found httpRecord) {
	c.host.Helper()
	eventually(c.host, "the http record "+prefix, func() bool {
		for _, record := range c.host.httpRecords(c.ID()) {
			if strings.HasPrefix(record.String(), prefix) {
				found = record
			}
		}
		return found.raw != ""
	})
	return found
}
