package proxy

import (
	"container/list"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"time"

	"github.com/miekg/dns"
)

const (
	// maxQueries bounds the queries that wait for an upstream server, and maxDNSConnections those open over TCP.
	maxQueries        = 512
	maxDNSConnections = 128
	dnsIdleTimeout    = 10 * time.Second

	// ednsUDPSize is the EDNS0 payload size. It avoids fragmentation on any ordinary link.
	ednsUDPSize = 1232
)

// listen opens the DNS server's sockets on one of the gateway's addresses, and returns the functions that serve them.
func (r *resolver) listen(address netip.Addr) ([]func() error, error) {
	var servers []func() error
	for _, port := range []uint16{DNSPort, RedirectedDNSPort} {
		endpoint := netip.AddrPortFrom(address, port)
		udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(endpoint))
		if err != nil {
			return nil, err
		}
		tcp, err := listenTCP(endpoint)
		if err != nil {
			return nil, err
		}

		redirected := port == RedirectedDNSPort
		servers = append(servers,
			func() error { return r.serveUDP(udp, redirected) },
			func() error { return r.serveTCP(tcp, redirected) },
		)
	}
	return servers, nil
}

func (r *resolver) serveUDP(conn *net.UDPConn, redirected bool) error {
	buffer := make([]byte, ednsUDPSize)
	for {
		n, client, err := conn.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return fmt.Errorf("serve DNS: %w", err)
		}
		query := new(dns.Msg)
		if query.Unpack(buffer[:n]) != nil || query.Response {
			continue
		}

		go func() {
			if reply := r.respond(query, redirected, udpSizeFor(query)); reply != nil {
				_, _ = conn.WriteToUDPAddrPort(reply, client)
			}
		}()
		// The query runs until it is answered or has to wait, so that a flood queues in the socket and not in memory.
		runtime.Gosched()
	}
}

func udpSizeFor(query *dns.Msg) int {
	if edns := query.IsEdns0(); edns != nil {
		return min(int(edns.UDPSize()), ednsUDPSize)
	}
	return dns.MinMsgSize
}

func (r *resolver) serveTCP(listener net.Listener, redirected bool) error {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return fmt.Errorf("serve DNS over TCP: %w", err)
		}
		leave := r.connections.join(func() { _ = conn.Close() })
		go func() {
			defer leave()
			defer conn.Close()
			r.serveConnection(&dns.Conn{Conn: conn}, redirected)
		}()
	}
}

func (r *resolver) serveConnection(conn *dns.Conn, redirected bool) {
	for {
		_ = conn.SetDeadline(time.Now().Add(dnsIdleTimeout))
		query, err := conn.ReadMsg()
		if err != nil || query.Response {
			return
		}
		reply := r.respond(query, redirected, dns.MaxMsgSize)

		_ = conn.SetDeadline(time.Now().Add(dnsIdleTimeout))
		if _, err := conn.Write(reply); err != nil {
			return
		}
	}
}

// respond returns the packed reply to a query.
func (r *resolver) respond(query *dns.Msg, redirected bool, maxSize int) []byte {
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	if query.IsEdns0() != nil {
		reply.SetEdns0(ednsUDPSize, false)
	}
	r.answer(query, reply, redirected)

	reply.Truncate(maxSize)
	packed, err := reply.Pack()
	if err != nil {
		packed, _ = new(dns.Msg).SetRcode(query, dns.RcodeServerFailure).Pack()
	}
	return packed
}

// waitingRoom holds a bounded number of tasks. When it is full, it ends the oldest to make room. Tasks that hang can then
// never keep out one that would finish at once, as they would if the newest were turned away.
type waitingRoom struct {
	size int

	mu sync.Mutex
	// tasks has the function that ends each task, oldest first.
	tasks list.List
}

// join adds a task, which must call leave when it has finished.
func (w *waitingRoom) join(end func()) (leave func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.tasks.Len() == w.size {
		w.tasks.Remove(w.tasks.Front()).(func())()
	}

	element := w.tasks.PushBack(end)
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.tasks.Remove(element) // This does nothing if it has been removed.
	}
}
