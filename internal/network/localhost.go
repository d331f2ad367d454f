package network

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/listen"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
)

// ForwardLocalhost passes each TCP connection to 127.0.0.1 in a network namespace
// on to the same port inside a sandbox that has a stack of its own. That is where
// CRI connects for a port-forward. Nothing of it outlasts the process.
func ForwardLocalhost(namespace string, sandbox backends.Dialer) (io.Closer, error) {
	var listener *net.TCPListener
	if err := netns.Do(namespace, func() (err error) {
		if err = netns.LoopbackUp(); err == nil {
			// A socket map takes no multipath socket.
			var config net.ListenConfig
			config.SetMultipathTCP(false)
			var l net.Listener
			if l, err = config.Listen(context.Background(), "tcp4", "127.0.0.1:0"); err == nil {
				listener = l.(*net.TCPListener)
			}
		}
		return err
	}); err != nil {
		return nil, err
	}
	sockets, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.SockMap, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	steering, err := steerTo(listener, sockets, namespace)
	if err != nil {
		return nil, errors.Join(err, listener.Close(), sockets.Close())
	}
	go func() {
		defer sockets.Close()
		defer steering.Close()
		connections := listen.Retrying(listener)
		for {
			conn, err := connections.Accept()
			if err != nil {
				return
			}
			go forward(conn, sandbox)
		}
	}()
	return listener, nil
}

func forward(conn net.Conn, sandbox backends.Dialer) {
	defer conn.Close()
	if !conn.RemoteAddr().(*net.TCPAddr).IP.IsLoopback() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if inside, err := sandbox.Dial(ctx, conn.LocalAddr().(*net.TCPAddr).AddrPort().Port()); err == nil {
		netns.Relay(conn, inside)
	}
}

// steerTo has the kernel give one listener the connections for every port of 127.0.0.1.
func steerTo(listener *net.TCPListener, sockets *ebpf.Map, namespace string) (link.Link, error) {
	raw, err := listener.SyscallConn()
	if err != nil {
		return nil, err
	}
	if closed := raw.Control(func(fd uintptr) { err = sockets.Put(uint32(0), uint64(fd)) }); closed != nil || err != nil {
		return nil, errors.Join(closed, err)
	}
	// The offsets are those in struct bpf_sk_lookup.
	const protocolField, localIP4Field, localhost, pass = 12, 40, 0x0100007f, 1
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SkLookup, AttachType: ebpf.AttachSkLookup, License: "Apache-2.0", Instructions: asm.Instructions{
		asm.Mov.Reg(asm.R6, asm.R1),
		asm.LoadMem(asm.R2, asm.R6, protocolField, asm.Word),
		asm.JNE.Imm(asm.R2, unix.IPPROTO_TCP, "done"),
		asm.LoadMem(asm.R2, asm.R6, localIP4Field, asm.Word),
		asm.JNE.Imm(asm.R2, localhost, "done"),
		asm.StoreImm(asm.RFP, -4, 0, asm.Word),
		asm.LoadMapPtr(asm.R1, sockets.FD()),
		asm.Mov.Reg(asm.R2, asm.RFP),
		asm.Add.Imm(asm.R2, -4),
		asm.FnMapLookupElem.Call(),
		asm.JEq.Imm(asm.R0, 0, "done"),
		asm.Mov.Reg(asm.R7, asm.R0),
		asm.Mov.Reg(asm.R1, asm.R6),
		asm.Mov.Reg(asm.R2, asm.R7),
		asm.Mov.Imm(asm.R3, 0),
		asm.FnSkAssign.Call(),
		asm.Mov.Reg(asm.R1, asm.R7),
		asm.FnSkRelease.Call(),
		asm.Mov.Imm(asm.R0, pass).WithSymbol("done"),
		asm.Return(),
	}})
	if err != nil {
		return nil, err
	}
	defer program.Close()
	ns, err := os.Open(namespace)
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	return link.AttachNetNs(int(ns.Fd()), program)
}
