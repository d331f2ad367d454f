package integration

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	_ "google.golang.org/grpc/encoding/gzip" // The server then answers a compressed message with a compressed one.
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/bulkhead-runtime/bulkhead/integration/standin"
)

// These are the credentials that the stand-in services accept. They are valid nowhere else.
const (
	serviceKey   = "key-0f0e-only-the-stand-ins-know-this-one"
	anthropicKey = "sk-ant-api03-only-the-stand-in-for-anthropic-knows-this"
	openAIKey    = "sk-proj-only-the-stand-in-for-openai-knows-this"
	gitToken     = "ghp_OnlyTheStandInForGitKnowsThisToken00"
)

const gitCommit = "git -c user.name=test -c user.email=test@example.test commit -q --allow-empty -m "

// serveGit serves the private repository /acme/app.git under a name, and returns its directory. It has one commit.
func (api *apiServers) serveGit(name string) string {
	root := api.inet.t.TempDir()
	shell(api.inet.t, "git init -q -b main "+root+"/acme/app.git; cd "+root+"/acme/app.git; "+gitCommit+"first")
	api.mux.Handle(name+"/acme/app.git/", must(standin.Git(root, gitToken)))
	return root + "/acme/app.git"
}

// needingKey answers 401 to a request whose bearer token is not serviceKey.
func needingKey(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+serviceKey {
			http.Error(w, "the key is wrong", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// servePythonServers runs testdata/servers.py behind mcp.test/json, mcp.test/sse and api.test/websocket. It returns
// the file that lists the tools that were called.
func (api *apiServers) servePythonServers(t *testing.T) (calls string) {
	dir := must(os.MkdirTemp("", "py")) // The name of t.TempDir is too long for a socket.
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	runInBackground(t, needPython(t)+"/bin/python3", "testdata/servers.py", dir)

	for _, pattern := range []string{"mcp.test/json", "mcp.test/sse", "api.test/websocket"} {
		_, name, _ := strings.Cut(pattern, "/")
		dial := func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", dir+"/"+name) }
		eventually(t, "the server for "+pattern, func() bool {
			conn, err := dial(t.Context(), "", "")
			return err == nil && conn.Close() == nil
		})
		api.mux.Handle(pattern, needingKey(&httputil.ReverseProxy{
			Rewrite: func(r *httputil.ProxyRequest) {
				r.Out.URL.Scheme = "http"
				r.Out.URL.Host = r.In.Host
			},
			Transport:     &http.Transport{DialContext: dial, DisableKeepAlives: true},
			FlushInterval: -1,
			ErrorLog:      log.New(io.Discard, "", 0),
		}))
	}
	return dir + "/calls"
}

// listenAsAPI listens on a port of api.test, and returns the TLS settings for it.
func (api *apiServers) listenAsAPI(port string) (listener net.Listener, config *tls.Config) {
	inNetns(api.inet.t, api.inet.path, func() { listener = api.inet.listen(net.JoinHostPort(apiAddress, port)) })
	return listener, &tls.Config{Certificates: []tls.Certificate{*must(api.ca.Issue("api.test"))}}
}

// serveGRPC serves echoOverGRPC as every method, and returns its target.
func (api *apiServers) serveGRPC() string {
	listener, config := api.listenAsAPI("50053")
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(config)), grpc.UnknownServiceHandler(echoOverGRPC))
	api.inet.t.Cleanup(server.Stop)
	go func() { _ = server.Serve(listener) }()
	return "api.test:50053"
}

// echoOverGRPC answers each message with its text and the caller's credential. It answers "fail" with an error.
func echoOverGRPC(_ any, stream grpc.ServerStream) error {
	authorization := strings.Join(metadata.ValueFromIncomingContext(stream.Context(), "authorization"), ",")
	if authorization != "Bearer "+serviceKey {
		return status.Error(codes.Unauthenticated, "the key is wrong")
	}
	for {
		var message wrapperspb.StringValue
		err := stream.RecvMsg(&message)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case message.GetValue() == "fail":
			return status.Error(codes.NotFound, "nothing for "+authorization)
		}
		if err := stream.SendMsg(wrapperspb.String(message.GetValue() + " for " + authorization)); err != nil {
			return err
		}
	}
}

// serveRegistry serves the npm package @acme/tool and the Python package tool on registry.test. npm's paths need
// serviceKey as a bearer token, and pip's need it as a password.
func (api *apiServers) serveRegistry(t *testing.T) {
	dir := t.TempDir()
	writeFile(t, dir+"/package/package.json", `{"name": "@acme/tool", "version": "1.0.0"}`)
	writeFile(t, dir+"/package/README", "installed\n")
	writeFile(t, dir+"/npm/@acme/tool", `{"name": "@acme/tool", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {
		"name": "@acme/tool", "version": "1.0.0", "dist": {"tarball": "https://registry.test/npm/@acme/tool.tgz"}}}}`)
	shell(t, "cd "+dir+"; tar -czf npm/@acme/tool.tgz package; mkdir -p simple/tool; cp "+api.inet.files+"/*.whl simple/tool")

	files := http.FileServer(http.Dir(dir))
	api.mux.Handle("registry.test/npm/", needingKey(files))
	api.mux.HandleFunc("registry.test/simple/", func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != serviceKey {
			http.Error(w, "the key is wrong", http.StatusUnauthorized)
			return
		}
		files.ServeHTTP(w, r)
	})
}
