package integration

import (
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"os/exec"
	"testing"
	"time"

	"golang.org/x/net/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
)

// serveOtherProtocols starts the servers that are neither the web's nor DNS. It must be called in their namespace.
func (inet *fakeInternet) serveOtherProtocols() {
	inet.echoTCP(":5432")

	// This one speaks first, as SMTP and SSH servers do.
	serveConnections(inet.listen(":25"), func(conn net.Conn) {
		_, _ = io.WriteString(conn, "220 ready\r\n")
		echo(conn, conn)
	})

	// This one echoes for a second, and then closes with data unread, which sends a reset.
	serveConnections(inet.listen(":12"), func(conn net.Conn) {
		_ = conn.SetDeadline(time.Now().Add(time.Second))
		echo(conn, conn)
	})

	serveConnections(inet.listen(":9418"), func(conn net.Conn) {
		socket := must(conn.(*net.TCPConn).File())
		defer socket.Close()
		daemon := exec.Command("git", "daemon", "--inetd", "--export-all", "--log-destination=none", "--base-path="+inet.files)
		daemon.Stdin = socket
		daemon.Stdout = socket
		_ = daemon.Run()
	})

	for address, server := range map[string]*grpc.Server{
		":50051": grpc.NewServer(),
		":50052": grpc.NewServer(grpc.Creds(credentials.NewTLS(inet.tls))),
	} {
		grpc_health_v1.RegisterHealthServer(server, health.NewServer())
		listener := inet.listen(address)
		inet.t.Cleanup(server.Stop)
		go func() { _ = server.Serve(listener) }()
	}
}

// addStreams gives the web servers the paths that are more than a request and its response.
func (inet *fakeInternet) addStreams(mux *http.ServeMux) {
	mux.Handle("/git/", &cgi.Handler{
		Path: must(exec.LookPath("git")), Args: []string{"http-backend"}, Root: "/git",
		Env: []string{"GIT_PROJECT_ROOT=" + inet.files, "GIT_HTTP_EXPORT_ALL=1"},
	})
	mux.Handle("/websocket", websocket.Handler(func(conn *websocket.Conn) { echo(conn, conn) }))

	// This is a download that never ends.
	mux.HandleFunc("/endless", func(w http.ResponseWriter, r *http.Request) {
		for ; r.Context().Err() == nil; time.Sleep(20 * time.Millisecond) {
			_, _ = io.WriteString(w, "more\n")
			_ = http.NewResponseController(w).Flush()
		}
	})

	// Both of these echo whatever follows the request, so a client can tell whether its bytes got through.
	for path, response := range map[string]string{
		"/upgrade/accept":  "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n",
		"/upgrade/decline": "HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\ndeclined",
	} {
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
			conn, buffered, err := http.NewResponseController(w).Hijack()
			if err != nil {
				return
			}
			defer conn.Close()
			_, _ = io.WriteString(conn, response)
			echo(conn, buffered)
		})
	}
}

// serveSilently accepts connections on port 11, and neither reads, writes nor closes them until the test ends.
func (inet *fakeInternet) serveSilently(t testing.TB) {
	var listener net.Listener
	inNetns(t, inet.path, func() { listener = must(net.Listen("tcp", ":11")) })
	t.Cleanup(func() { _ = listener.Close() })
	serveConnections(listener, func(conn net.Conn) {
		<-t.Context().Done()
		_ = conn.(*net.TCPConn).SetLinger(0)
	})
}

// watchPort returns a journal that gets "tcp" for each connection to an address and port, and "udp" for each datagram.
func (inet *fakeInternet) watchPort(address string) *journal {
	seen := &journal{}
	inNetns(inet.t, inet.path, func() {
		serveConnections(inet.listen(address), func(net.Conn) { seen.add("tcp") })
		conn := inet.listenUDP(address)
		go func() {
			packet := make([]byte, 1500)
			for _, _, err := conn.ReadFrom(packet); err == nil; _, _, err = conn.ReadFrom(packet) {
				seen.add("udp")
			}
		}()
	})
	return seen
}
