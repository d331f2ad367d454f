// Command demoserver is the whole internet of make demo: a resolver, a model's API and a git host.
//
//	KEY=... TOKEN=... demoserver ADDRESS REPOSITORIES CA_FILE
//
// It resolves every name to ADDRESS, where it listens on ports 53 and 443. The API needs KEY, and the repositories need
// TOKEN. Once it is ready, it writes the certificate of its CA to CA_FILE.
package main

import (
	"crypto/tls"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/miekg/dns"

	"github.com/bulkhead-runtime/bulkhead/integration/standin"
	"github.com/bulkhead-runtime/bulkhead/integration/testca"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: demoserver ADDRESS REPOSITORIES CA_FILE")
	}
	log.Fatal(serve(os.Args[1], os.Args[2], os.Args[3]))
}

func serve(address, repositories, caFile string) error {
	git, err := standin.Git(repositories, os.Getenv("TOKEN"))
	if err != nil {
		return err
	}
	model := standin.Model{Key: os.Getenv("KEY"), Reply: []string{"Your request came with the real key."}}
	mux := http.NewServeMux()
	mux.Handle("git.example.test/", git)
	mux.HandleFunc("POST model.example.test/v1/messages", model.ServeAnthropic)

	queries, err := net.ListenPacket("udp", net.JoinHostPort(address, "53"))
	if err != nil {
		return err
	}
	go func() { log.Fatal(dns.ActivateAndServe(nil, queries, resolveTo(net.ParseIP(address)))) }()
	listener, err := net.Listen("tcp", net.JoinHostPort(address, "443"))
	if err != nil {
		return err
	}

	ca, err := testca.New("bulkhead's demo")
	if err != nil {
		return err
	}
	if err := os.WriteFile(caFile, []byte(ca.PEM()), 0o600); err != nil {
		return err
	}
	issue := func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) { return ca.Issue(hello.ServerName) }
	server := &http.Server{Handler: mux, TLSConfig: &tls.Config{GetCertificate: issue}, ReadHeaderTimeout: time.Minute}
	return server.ServeTLS(listener, "", "")
}

func resolveTo(address net.IP) dns.HandlerFunc {
	return func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		reply.RecursionAvailable = true
		if question := query.Question[0]; question.Qtype == dns.TypeA {
			header := dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 60}
			reply.Answer = []dns.RR{&dns.A{Hdr: header, A: address}}
		}
		_ = w.WriteMsg(reply)
	}
}
