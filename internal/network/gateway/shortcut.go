package gateway

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
)

// bulkSize is less than a full packet, and more than one that only opens or closes a connection.
const bulkSize = 1024

// addShortcut hands a download's packets from the outer link straight to the sandbox's copy of it.
//
// The filter lets everything in that is for the sandbox, so this only spares them the
// routing and the tracking. A connection's other packets keep it tracked.
func (s *splice) addShortcut() error {
	outer, err := netlink.LinkByName(s.Name)
	if err != nil || outer.Attrs().EncapType != "ether" {
		return err
	}
	queue := netns.Ingress(outer)
	if err := netlink.QdiscAdd(queue); err != nil {
		return err
	}
	for _, p := range s.global() {
		program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "bulkhead", Type: ebpf.SchedCLS, Instructions: shortcut(p.Addr(), s.inner.Attrs().Index)})
		if err != nil {
			return err
		}
		filter := &netlink.BpfFilter{FilterAttrs: netlink.FilterAttrs{LinkIndex: queue.LinkIndex, Parent: queue.Handle, Protocol: unix.ETH_P_IPV6}, Fd: program.FD(), DirectAction: true}
		if p.Addr().Is4() {
			filter.Protocol = unix.ETH_P_IP
		}
		if err := errors.Join(netlink.FilterAdd(filter), program.Close()); err != nil {
			return err
		}
	}
	return nil
}

// shortcut returns a program that redirects large TCP segments for an address to the peer of a veth.
//
//nolint:gosec // Instructions carry their operands' bits as int32.
func shortcut(to netip.Addr, veth int) asm.Instructions {
	const ip, usual, nextFilter = 14, "usual", -1
	program := asm.Instructions{asm.Mov.Reg(asm.R6, asm.R1), asm.LoadMem(asm.R0, asm.R6, 0, asm.Word), asm.JLE.Imm(asm.R0, bulkSize, usual)}
	want := func(at int32, size asm.Size, mask int32, value uint32) {
		program = append(program, asm.LoadAbs(at, size), asm.And.Imm32(asm.R0, mask), asm.JNE.Imm32(asm.R0, int32(value), usual))
	}
	destination, tcp := int32(ip+24), int32(ip+40)
	if to.Is4() {
		destination, tcp = ip+16, ip+20
		want(ip, asm.Byte, -1, 0x45)    // no options
		want(ip+6, asm.Half, 0x3fff, 0) // no fragment
		want(ip+9, asm.Byte, -1, unix.IPPROTO_TCP)
	} else {
		want(ip+6, asm.Byte, -1, unix.IPPROTO_TCP)
	}
	for at, address := 0, to.AsSlice(); at < len(address); at += 4 {
		want(destination+int32(at), asm.Word, -1, binary.BigEndian.Uint32(address[at:]))
	}
	want(tcp+13, asm.Byte, 0x07, 0) // no SYN, FIN or RST
	return append(program,
		asm.LoadAbs(tcp+2, asm.Half), asm.JLE.Imm(asm.R0, lastOwnPort, usual),
		asm.Mov.Imm(asm.R1, int32(veth)), asm.Mov.Imm(asm.R2, 0), asm.FnRedirectPeer.Call(), asm.Return(),
		asm.Mov.Imm(asm.R0, nextFilter).WithSymbol(usual), asm.Return(),
	)
}
