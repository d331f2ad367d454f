package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

var socketProbes = map[string]probe{
	"socket/tcp":       func() string { return exchange(listenTCP()) },
	"socket/own-ip":    func() string { return exchange(must(net.Listen("tcp4", "192.0.2.2:0"))) },
	"socket/abstract":  func() string { return exchange(must(net.Listen("unix", "@probe"))) },
	"socket/seqpacket": func() string { return exchange(must(net.Listen("unixpacket", "@packets"))) },
	"socket/refused":   func() string { return outcomeOf(net.Dial("tcp4", "127.0.0.1:9")) },
	"socket/in-use": func() string {
		listener := listenTCP()
		defer listener.Close()
		return outcomeOf(net.Listen("tcp4", listener.Addr().String()))
	},
	"socket/reuseport": func() string {
		var results []string
		for range 2 {
			socket := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
			defer unix.Close(socket)
			check(unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1))
			check(unix.Bind(socket, &unix.SockaddrInet4{Port: 8099}))
			results = append(results, outcome(unix.Listen(socket, 1)))
		}
		return fmt.Sprint(results)
	},
	"socket/tcp-options": func() string {
		socket := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
		defer unix.Close(socket)
		var values []int
		for _, option := range []int{unix.TCP_NODELAY, unix.TCP_KEEPIDLE, unix.TCP_KEEPCNT, unix.TCP_USER_TIMEOUT} {
			check(unix.SetsockoptInt(socket, unix.IPPROTO_TCP, option, 20))
			values = append(values, must(unix.GetsockoptInt(socket, unix.IPPROTO_TCP, option)))
		}
		return fmt.Sprint(values)
	},
	"socket/udp": func() string {
		server := must(net.ListenPacket("udp4", "127.0.0.1:0"))
		defer server.Close()
		conn := must(net.Dial("udp4", server.LocalAddr().String()))
		defer conn.Close()
		must(conn.Write(make([]byte, 9000)))
		size, _, err := server.ReadFrom(make([]byte, 10000))
		return fmt.Sprintln(size, outcome(err))
	},
	"socket/multicast": func() string {
		group := &net.UDPAddr{IP: net.IPv4(224, 0, 0, 251), Port: 5353}
		return outcome(must(net.ListenMulticastUDP("udp4", must(net.InterfaceByName("eth0")), group)).Close())
	},
	"socket/pass-descriptor": func() string {
		ends := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
		defer unix.Close(ends[0])
		defer unix.Close(ends[1])
		f := create("file", "passed")
		defer f.Close()
		check(unix.Sendmsg(ends[0], []byte{0}, unix.UnixRights(fd(f)), nil, 0))
		control := make([]byte, unix.CmsgSpace(4))
		_, _, _, _, err := unix.Recvmsg(ends[1], make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
		check(err)
		passed := must(unix.ParseUnixRights(&must(unix.ParseSocketControlMessage(control))[0]))[0]
		defer unix.Close(passed)
		return receive(passed)
	},
	"socket/peer-credentials": func() string {
		listener := must(net.ListenUnix("unix", &net.UnixAddr{Name: "@credentials"}))
		defer listener.Close()
		cmd := asUser(child("dial", "@credentials"))
		check(cmd.Run())
		conn := must(must(listener.AcceptUnix()).File())
		defer conn.Close()
		peer := must(unix.GetsockoptUcred(fd(conn), unix.SOL_SOCKET, unix.SO_PEERCRED))
		return fmt.Sprintln(peer.Uid, peer.Gid, int(peer.Pid) == cmd.Process.Pid)
	},
	"socket/ping": func() string {
		socket := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMP))
		defer unix.Close(socket)
		const echoRequest = "\x08\x00\x00\x00\x00\x00\x00\x01"
		check(unix.Sendto(socket, []byte(echoRequest+"hello"), 0, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
		return receive(socket)[len(echoRequest):]
	},
	"socket/raw": func() string { return outcome(must(net.ListenPacket("ip4:icmp", "127.0.0.1")).Close()) },
	"socket/interfaces": func() string {
		link := must(net.InterfaceByName("eth0"))
		return fmt.Sprintln(link.MTU, link.Flags&net.FlagUp, must(link.Addrs())[0])
	},
	"socket/routes":        func() string { return output(sh("ip -4 route | grep -o 'default via [0-9.]* dev eth0'")) },
	"socket/sys-class-net": func() string { return read("/sys/class/net/eth0/mtu") },
	"socket/netstat": func() string {
		listener := listenTCP()
		defer listener.Close()
		return fmt.Sprint(strings.Contains(read("/proc/net/tcp"), fmt.Sprintf(":%04X ", listener.Addr().(*net.TCPAddr).Port)))
	},
	"socket/somaxconn": func() string { return outcomeOf(os.ReadFile("/proc/sys/net/core/somaxconn")) },
}

func listenTCP() net.Listener { return must(net.Listen("tcp4", "127.0.0.1:0")) }

// exchange sends a request, shuts down that direction, and returns the reply. It closes the listener.
func exchange(listener net.Listener) string {
	defer listener.Close()
	client := must(net.Dial(listener.Addr().Network(), listener.Addr().String()))
	defer client.Close()
	server := must(listener.Accept())
	must(io.WriteString(client, "request"))
	check(client.(interface{ CloseWrite() error }).CloseWrite())
	must(fmt.Fprintf(server, "reply to %s", must(io.ReadAll(server))))
	check(server.Close())
	return string(must(io.ReadAll(client)))
}
