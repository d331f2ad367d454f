package integration

import (
	"archive/zip"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// These are the addresses of the fake internet. Its web and echo servers answer on all of them.
const (
	siteAddress   = "203.0.113.10"
	otherAddress  = "203.0.113.20"
	listedAddress = "203.0.113.30"
	siteAddress6  = "2001:db8:1::10"
	otherAddress6 = "2001:db8:1::20"
	// resolverAddress is the one that the policy names, and secondResolver another.
	resolverAddress  = "10.9.0.53"
	resolverAddress6 = "fd00:9::53"
	secondResolver   = "203.0.113.53"
	// insideResolver knows no name but that of the corporate proxy.
	insideResolver = "10.9.0.54"
	// briefAddress belongs to brief.test alone, whose record has a TTL of one second.
	briefAddress    = "203.0.113.14"
	proxyAddress    = "203.0.113.40"
	corporateProxy  = "10.9.0.8"
	privateAddress  = "10.9.0.5"
	listedPrivate   = "10.9.5.5"
	privateAddress6 = "fd00:9::5"
	linkLocal       = "169.254.7.7"
	// hostAddress is a public address of the host.
	hostAddress = "198.51.100.1"
	// unroutedAddress6 is one that the host has no route to. Nothing answers on it.
	unroutedAddress6 = "2001:db8:dead::1"
)

var zone = append([]string{
	"site.test. A " + siteAddress, "shared.test. A " + siteAddress, "other.test. A " + otherAddress,
	"six.test. AAAA " + siteAddress6, "other6.test. AAAA " + otherAddress6,
	"alias.test. CNAME edge.cdn.test.", "edge.cdn.test. A 203.0.113.11", "files.wild.test. A 203.0.113.12",
	"rebind.test. A " + privateAddress, "api.team.svc.cluster.test. A " + listedPrivate, "echo.test. A 203.0.113.13",
	"brief.test. 1 A " + briefAddress, "proxy.test. A " + proxyAddress,
	"dual.test. A " + siteAddress, "dual.test. AAAA " + unroutedAddress6, "secret.wild.test. A 203.0.113.12",
	// These two are in the preset python.
	"pypi.org. A " + siteAddress, "files.pythonhosted.org. A " + siteAddress,
}, apiZone()...)

// fakeInternet is a network namespace with servers in it, which the test's own namespace routes to.
type fakeInternet struct {
	t    testing.TB
	path string
	// files is the web server's root directory. It also has the server's certificate, ca.pem.
	files   string
	subnets int
	tls     *tls.Config
	api     *apiServers

	// queried has the names that the resolvers were asked for, and requested the hosts that the web servers were.
	queried, requested journal
}

// journal collects what a server has seen.
type journal struct {
	mu      sync.Mutex
	entries []string
}

func (j *journal) add(entry string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries = append(j.entries, entry)
}

// take returns the distinct entries since the last call, in order of their text.
func (j *journal) take() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	distinct := slices.Compact(slices.Sorted(slices.Values(j.entries)))
	j.entries = nil
	return distinct
}

func newNetnsFile(t testing.TB) string {
	name := newID()
	shell(t, "ip netns add "+name)
	t.Cleanup(func() { shell(t, "ip netns delete "+name+`; [ -n "$(ip netns)" ] || umount /run/netns`) })
	return "/run/netns/" + name
}

// inNetns calls f on a thread that has entered a network namespace. The sockets that f makes stay in that namespace.
func inNetns(t testing.TB, path string, f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	enter := func(ns *os.File) { require.NoError(t, unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET)) }
	home := must(os.Open("/proc/thread-self/ns/net"))
	target := must(os.Open(path))
	defer home.Close()
	defer target.Close()
	enter(target)
	defer enter(home)
	f()
}

func newFakeInternet(t testing.TB) *fakeInternet {
	inet := &fakeInternet{t: t, path: newNetnsFile(t), files: t.TempDir()}
	shell(t, `ip link add uplink type veth peer name eth0 netns `+inet.path+`
		echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
		echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad; echo 0 >/proc/sys/net/ipv6/conf/uplink/accept_dad
		ip address add `+hostAddress+
		`/24 dev uplink; ip address add 2001:db8:f::1/64 dev uplink nodad; ip link set uplink up
		ip route add default via 198.51.100.2; ip route add default via 2001:db8:f::2
		ip route add unreachable `+unroutedAddress6)
	t.Cleanup(func() { shell(t, "ip link delete uplink; ip route delete unreachable "+unroutedAddress6) })

	hosted := []string{siteAddress, otherAddress, listedAddress, siteAddress6, otherAddress6, resolverAddress,
		resolverAddress6, secondResolver, insideResolver, briefAddress, proxyAddress, corporateProxy,
		privateAddress, listedPrivate, privateAddress6, linkLocal, "203.0.113.11", "203.0.113.12", "203.0.113.13"}
	hosted = append(hosted, apiAddresses()...)
	netns{t, inet.path}.run(`echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip link set lo up; ip link set eth0 up
		ip address add 198.51.100.2/24 dev eth0; ip address add 2001:db8:f::2/64 dev eth0 nodad
		ip route add default via ` + hostAddress + `; ip route add default via 2001:db8:f::1
		for a in ` + strings.Join(hosted, " ") + `; do ip address add $a dev lo; done`)

	inet.tls = inet.certificate()
	inet.api = newAPIServers(inet)
	web := &http.Server{
		Handler: inet.api.before(inet.site()), TLSConfig: inet.tls.Clone(), ErrorLog: log.New(io.Discard, "", 0),
	}
	web.TLSConfig.GetConfigForClient = inet.api.tlsConfig
	plainWeb := &http.Server{Handler: web.Handler, Protocols: new(http.Protocols)}
	plainWeb.Protocols.SetHTTP1(true)
	plainWeb.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(func() { _ = web.Close() })
	t.Cleanup(func() { _ = plainWeb.Close() })

	inNetns(t, inet.path, func() {
		for _, plain := range []net.Listener{inet.listen(":80"), inet.listen(":8080")} {
			go func() { _ = plainWeb.Serve(plain) }()
		}
		for _, secure := range []net.Listener{inet.listen(":443"), inet.listen(":8443")} {
			go func() { _ = web.ServeTLS(secure, "", "") }()
		}
		inet.echoTCP(":7")
		inet.serveOtherProtocols()
		for _, address := range hosted {
			inet.echoUDP(net.JoinHostPort(address, "7"))
		}
		inet.echoUDP(siteAddress + ":443")
		inet.echoUDP(gitAddress + ":443")
		inet.serveDNS(resolverAddress, zone)
		inet.serveDNS(resolverAddress6, zone)
		inet.serveDNS(insideResolver, []string{"proxy.corp.test. A " + corporateProxy})
		inet.serveDNS(secondResolver, []string{"secret.test. A " + otherAddress})
	})
	inet.echoTCP(":7") // This one listens on the host.
	return inet
}

func (inet *fakeInternet) listen(address string) net.Listener {
	listener := must(net.Listen("tcp", address))
	inet.t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func (inet *fakeInternet) listenUDP(address string) net.PacketConn {
	conn := must(net.ListenPacket("udp", address))
	inet.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// serveConnections calls serve for each connection, in a goroutine, and then closes the connection.
func serveConnections(listener net.Listener, serve func(net.Conn)) {
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				serve(conn)
			}()
		}
	}()
}

// echo sends back what it reads. It hides the two ends' types from io.CopyBuffer, which would otherwise use splice(2),
// and hold a pipe's two descriptors for each of thousands of connections.
func echo(to io.Writer, from io.Reader) {
	_, _ = io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, 2048))
}

func (inet *fakeInternet) echoTCP(address string) {
	serveConnections(inet.listen(address), func(conn net.Conn) { echo(conn, conn) })
}

func (inet *fakeInternet) echoUDP(address string) {
	conn := inet.listenUDP(address)
	go func() {
		packet := make([]byte, 1500)
		for n, from, err := conn.ReadFrom(packet); err == nil; n, from, err = conn.ReadFrom(packet) {
			_, _ = conn.WriteTo(packet[:n], from)
		}
	}()
}

// serveDNS serves records on port 53 of an address, and records each name that is queried. It never answers for
// a name below slow.test.
func (inet *fakeInternet) serveDNS(address string, records []string) {
	var parsed []dns.RR
	for _, text := range records {
		parsed = append(parsed, must(dns.NewRR(text)))
	}
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		question := query.Question[0]
		inet.queried.add(question.Name)
		if strings.HasSuffix(question.Name, ".slow.test.") {
			return
		}
		reply := new(dns.Msg).SetRcode(query, dns.RcodeNameError)
		reply.RecursionAvailable = true
		known := parsed
		if n, err := strconv.Atoi(strings.TrimSuffix(question.Name, ".wild.test.")); err == nil {
			// Each has an address of its own, which nothing connects to.
			known = []dns.RR{
				&dns.A{
					Hdr: dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 3600},
					A:   net.IPv4(11, byte(n>>16), byte(n>>8), byte(n)),
				},
			}
		}
		for _, record := range known {
			if !strings.EqualFold(record.Header().Name, question.Name) {
				continue
			}
			alias, isAlias := record.(*dns.CNAME)
			reply.Rcode = dns.RcodeSuccess
			if isAlias {
				question.Name = alias.Target
			}
			if isAlias || record.Header().Rrtype == question.Qtype {
				reply.Answer = append(reply.Answer, record)
			}
		}
		_ = w.WriteMsg(reply)
	})
	address = net.JoinHostPort(address, "53")
	for _, server := range []*dns.Server{
		{PacketConn: inet.listenUDP(address), Handler: handler},
		{Listener: inet.listen(address), Handler: handler},
	} {
		go func() { _ = server.ActivateAndServe() }()
	}
}

// site serves a page, a git repository, a Python package, /zeros/MIB, and the paths of addStreams.
func (inet *fakeInternet) site() http.Handler {
	writeFile(inet.t, inet.files+"/index.html", "served\n")
	shell(inet.t, "cd "+inet.files+
		`; git init -q repo; cd repo
		git -c user.name=test -c user.email=test@example.test commit -q --allow-empty -m first
		git update-server-info`)

	const wheel = "tool-1.0-py3-none-any.whl"
	writeFile(inet.t, inet.files+"/simple/tool/index.html", `<a href="https://files.wild.test/`+wheel+`">`+wheel+`</a>`)
	file := must(os.Create(inet.files + "/" + wheel))
	defer file.Close()
	archive := zip.NewWriter(file)
	for name, text := range map[string]string{
		"METADATA": "Metadata-Version: 2.1\nName: tool\nVersion: 1.0\n",
		"WHEEL":    "Wheel-Version: 1.0\n",
		"RECORD":   "",
	} {
		must(io.WriteString(must(archive.Create("tool-1.0.dist-info/"+name)), text))
	}
	require.NoError(inet.t, archive.Close())

	mux := http.NewServeMux()
	mux.Handle("/", http.FileServer(http.Dir(inet.files)))
	mux.HandleFunc("/zeros/{mib}", func(w http.ResponseWriter, r *http.Request) {
		size := must(strconv.Atoi(r.PathValue("mib")))
		block := make([]byte, mib)
		w.Header().Set("Content-Length", strconv.Itoa(size*mib))
		for range size {
			if _, err := w.Write(block); err != nil {
				return
			}
		}
	})
	inet.addStreams(mux)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		inet.requested.add(r.Host)
		mux.ServeHTTP(w, r)
	})
}

func (inet *fakeInternet) certificate() *tls.Config {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		DNSNames: []string{
			"site.test", "shared.test", "other.test", "six.test", "other6.test", "alias.test", "*.wild.test",
			"brief.test", "dual.test", "pypi.org", "files.pythonhosted.org",
		},
		NotAfter: time.Now().Add(24 * time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	template.Subject.CommonName = "test"
	der := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	writeFile(inet.t, inet.files+"/ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})))
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}
}

// addVeth gives a namespace an eth0 with both address families, and returns its IPv4 address.
func (inet *fakeInternet) addVeth(t testing.TB, path string) string {
	inet.subnets++
	fill := strings.NewReplacer("$N", strconv.Itoa(inet.subnets)).Replace
	shell(t, fill(`ip link add test$N type veth peer name eth0 netns `+path+`
		ip address add 10.200.$N.1/24 dev test$N; ip address add 2001:db8:2:$N::1/64 dev test$N nodad
		ip address add 2001:db8:2:$N::99/128 dev test$N nodad; ip link set test$N up`))
	t.Cleanup(func() { runCommand(nil, "ip", "link", "delete", fill("test$N")) })
	netns{t, path}.run(fill(`echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip link set lo up; ip link set eth0 up
		ip address add 10.200.$N.2/24 dev eth0; ip address add 2001:db8:2:$N::2/64 dev eth0 nodad
		ip route add default via 10.200.$N.1; ip route add default via 2001:db8:2:$N::1`))
	return fill("10.200.$N.2")
}

// addNeighbour puts the fake internet's servers on the subnet of the latest veth, as another container of a Compose project
// would be. It returns their address there.
func (inet *fakeInternet) addNeighbour(t testing.TB, sandboxAddress string) string {
	address := strings.TrimSuffix(sandboxAddress, "2") + "7"
	netns{t, inet.path}.run("ip address add " + address + "/32 dev lo")
	shell(t, fmt.Sprintf(`ip route add %s via 198.51.100.2
		ip neighbour add proxy %[1]s dev test%d; echo 0 >/proc/sys/net/ipv4/neigh/test%[2]d/proxy_delay`,
		address, inet.subnets))
	return address
}

// newConnectedNetns returns a namespace that already has its veth, as under CRI, and its address.
func (inet *fakeInternet) newConnectedNetns(t testing.TB) (netns, string) {
	path := newNetnsFile(t)
	return netns{t, path}, inet.addVeth(t, path)
}

// withNetworkTools gives a container the probe, and this machine's curl, git and pip, which trust the test's servers.
func (inet *fakeInternet) withNetworkTools(t testing.TB, resolvConf string) oci.SpecOpts {
	dir := t.TempDir()
	shell(t, fmt.Sprintf("cp %s/probe %s/ca.pem %s", toolsDir, inet.files, dir))
	return oci.Compose(withHostPrograms(), bind(dir, "/test", "ro"),
		bind(writeFile(t, dir+"/resolv.conf", resolvConf), "/etc/resolv.conf", "ro"),
		oci.WithEnv([]string{"CURL_CA_BUNDLE=/test/ca.pem", "GIT_SSL_CAINFO=/test/ca.pem", "PIP_CERT=/test/ca.pem"}))
}

// startSandbox starts an idle container that is connected to the fake internet, and has the network tools.
func (inet *fakeInternet) startSandbox(h *host, opts ...oci.SpecOpts) *container {
	h.Helper()
	ns, _ := inet.newConnectedNetns(h)
	return inet.startSandboxIn(h, ns, opts...)
}

func (inet *fakeInternet) startSandboxIn(h *host, ns netns, opts ...oci.SpecOpts) *container {
	h.Helper()
	tools := inet.withNetworkTools(h, "nameserver "+resolverAddress+"\nnameserver "+resolverAddress6+"\n")
	// git looks up the host's own name, which clients such as Docker therefore put in /etc/hosts.
	hosts := bind(writeFile(h, h.TempDir()+"/hosts", "127.0.0.1 localhost sandbox\n"), "/etc/hosts", "ro")
	return h.newContainer(newID(), "exec sleep 10000", ns.spec(), tools, hosts, oci.WithHostname("sandbox"),
		oci.Compose(opts...)).start(nil)
}

// withGoClient mounts a copy of the program in the directory goclient at /goclient.
func withGoClient(t testing.TB) oci.SpecOpts {
	dir := t.TempDir()
	shell(t, "cp "+toolsDir+"/goclient "+dir)
	return oci.Compose(bind(dir+"/goclient", "/goclient", "ro"), oci.WithEnv([]string{"SSL_CERT_FILE=/test/ca.pem"}))
}

// withProbe mounts the probe at path.
func withProbe(t testing.TB, path string) oci.SpecOpts { return bind(copyOfProbe(t), path, "ro") }

// copyOfProbe returns a probe that can be mounted. The directory of bulkhead's programs is protected.
func copyOfProbe(t testing.TB) string {
	dir := t.TempDir()
	shell(t, "cp "+toolsDir+"/probe "+dir)
	return dir + "/probe"
}
