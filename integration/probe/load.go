package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// These are servers of the fake internet.
const (
	echoPort   = 7
	silentPort = 11
	resolver   = "10.9.0.53:53"
)

// load puts one kind of load on whatever lies between the probe and the servers.
func load(kind string, number int) error {
	return map[string]func(int) error{
		"open-connections":      openConnections,
		"abandoned-connections": abandonConnections,
		"stalled-connections":   stallConnections,
		"unanswered-queries":    lookUpAmongUnanswered,
		"queries":               sendQueries,
	}[kind](number)
}

// resolve returns the IPv4 address of a name, with a port.
func resolve(name string, port uint16) (string, error) {
	addresses, err := net.DefaultResolver.LookupNetIP(context.Background(), "ip4", name)
	if err != nil {
		return "", err
	}
	return netip.AddrPortFrom(addresses[0], port).String(), nil
}

// openConnections opens that many connections, and uses each again once all are open.
func openConnections(count int) error {
	server, err := resolve("echo.test.", echoPort)
	if err != nil {
		return err
	}
	conns := make([]net.Conn, count+1)
	use := func(i int) error {
		if err := greet(conns[i]); err != nil {
			return err
		}
		return expect(conns[i], greeting)
	}
	err = inParallel(count, func(i int) (err error) {
		conns[i], err = net.DialTimeout("tcp", server, timeout)
		if err != nil {
			return err
		}
		return use(i)
	})
	if err != nil {
		return err
	}
	return inParallel(count, use)
}

// abandonConnections opens and closes connections, one after another, to a server that neither speaks nor closes.
// Half of them send something first.
func abandonConnections(count int) error {
	server, err := resolve("echo.test.", silentPort)
	if err != nil {
		return err
	}
	for i := range count {
		conn, err := net.DialTimeout("tcp", server, timeout)
		if err != nil {
			return fmt.Errorf("connection %d: %w", i, err)
		}
		if i%2 == 0 {
			err = greet(conn)
		}
		_ = conn.Close()
		if err != nil {
			return fmt.Errorf("connection %d: %w", i, err)
		}
	}
	return nil
}

// stallConnections starts downloads that it never reads, and as many uploads that the server never reads. It then
// prints ready, and waits to be killed.
func stallConnections(count int) error {
	web, err := resolve("site.test.", 80)
	if err != nil {
		return err
	}
	silent, err := resolve("echo.test.", silentPort)
	if err != nil {
		return err
	}

	dialer := net.Dialer{Timeout: timeout, Control: shrinkBuffers}
	block := make([]byte, 64<<10)
	var downloads []net.Conn
	for range count / 2 {
		download, err := dialer.Dial("tcp", web)
		if err != nil {
			return err
		}
		downloads = append(downloads, download)
		if _, err := io.WriteString(download, "GET /zeros/1024 HTTP/1.1\r\nHost: site.test\r\n\r\n"); err != nil {
			return err
		}
		upload, err := dialer.Dial("tcp", silent)
		if err != nil {
			return err
		}
		go func() {
			for err := error(nil); err == nil; {
				_, err = upload.Write(block)
			}
		}()
	}
	fmt.Println("ready")
	time.Sleep(time.Hour)
	runtime.KeepAlive(downloads) // The garbage collector would close them.
	return nil
}

// shrinkBuffers keeps the probe's own sockets from using up its sandbox's memory.
func shrinkBuffers(_, _ string, socket syscall.RawConn) error {
	return socket.Control(func(fd uintptr) {
		_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, 16<<10)
		_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF, 16<<10)
	})
}

// lookUpAmongUnanswered sends that many queries which the resolver never answers. It goes on sending them while it
// looks up good names.
func lookUpAmongUnanswered(count int) error {
	conn, err := net.Dial("udp", resolver)
	if err != nil {
		return err
	}
	enough := make(chan struct{})
	go func() {
		for i := 1; ; i++ {
			_, _ = conn.Write(query(fmt.Sprintf("%d.slow.test", i)))
			if i == count {
				close(enough)
			}
			time.Sleep(time.Millisecond)
		}
	}()
	<-enough
	for i := range 20 {
		if _, err := resolve(fmt.Sprintf("%d.wild.test.", i), 0); err != nil {
			return err
		}
	}
	return nil
}

// sendQueries prints ready, and then sends queries for allowed and blocked names as fast as it can for some seconds.
func sendQueries(seconds int) error {
	conn, err := net.Dial("udp", resolver)
	if err != nil {
		return err
	}
	fmt.Println("ready")
	end := time.Now().Add(time.Duration(seconds) * time.Second)
	for i := 0; time.Now().Before(end); i++ {
		_, _ = conn.Write(query(fmt.Sprintf("%d.wild.test", i)))
		_, _ = conn.Write(query(fmt.Sprintf("%d.other.test", i)))
	}
	return nil
}

// query returns a DNS query for the A records of a name.
func query(name string) []byte {
	const recursionDesired, typeA, classIN = 0x0100, 1, 1
	var message []byte
	for _, field := range []uint16{1, recursionDesired, 1, 0, 0, 0} { // the ID, the flags, and the four sections' sizes
		message = binary.BigEndian.AppendUint16(message, field)
	}
	for label := range strings.SplitSeq(name+".", ".") {
		message = append(message, byte(len(label))) //nolint:gosec // The labels are short.
		message = append(message, label...)
	}
	return append(message, 0, typeA, 0, classIN)
}
