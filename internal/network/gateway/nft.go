package gateway

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// ruleset builds the table that bulkhead has in one namespace.
type ruleset struct {
	conn    *nftables.Conn
	table   *nftables.Table
	pending int
	err     error
}

// newRuleset starts an empty table in the calling thread's namespace.
func newRuleset() (*ruleset, error) {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return nil, err
	}
	r := &ruleset{conn: conn, table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "bulkhead"}}
	// A gateway that was killed may have left one.
	conn.DelTable(conn.AddTable(r.table))
	conn.AddTable(r.table)
	return r, nil
}

// step is a match or an action in a rule.
type step []expr.Any

// chain returns a function that appends a rule to a new chain.
func (r *ruleset) chain(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority nftables.ChainPriority) func(...step) {
	chain := &nftables.Chain{Table: r.table, Name: name}
	if hook != nil {
		chain.Type, chain.Hooknum, chain.Priority = kind, hook, &priority
	}
	r.conn.AddChain(chain)
	return func(steps ...step) {
		r.conn.AddRule(&nftables.Rule{Table: r.table, Chain: chain, Exprs: slices.Concat(steps...)})
		r.queue(nil)
	}
}

// queue counts a change, given the error in making it. The kernel's answers to one batch must fit in the socket's buffer.
func (r *ruleset) queue(err error) {
	r.err = errors.Join(r.err, err)
	if r.pending++; r.pending == 64 {
		_ = r.commit()
	}
}

// commit returns the first error of any batch.
func (r *ruleset) commit() error {
	r.err, r.pending = errors.Join(r.err, r.conn.Flush()), 0
	return r.err
}

func u32(n uint32) []byte       { return binary.NativeEndian.AppendUint32(nil, n) }
func portBytes(n uint16) []byte { return binary.BigEndian.AppendUint16(nil, n) }

func equal(load expr.Any, value []byte) step {
	return step{load, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value}}
}

// not negates a step that makes one comparison.
func not(s step) step {
	last := *s[len(s)-1].(*expr.Cmp)
	last.Op = expr.CmpOpNeq
	return append(slices.Clone(s[:len(s)-1]), &last)
}

func meta(key expr.MetaKey, value []byte) step {
	return equal(&expr.Meta{Key: key, Register: 1}, value)
}
func protocol(number byte) step { return meta(expr.MetaKeyL4PROTO, []byte{number}) }

func familyOf(a netip.Addr) byte {
	if a.Is4() {
		return unix.NFPROTO_IPV4
	}
	return unix.NFPROTO_IPV6
}

func family(a netip.Addr) step { return meta(expr.MetaKeyNFPROTO, []byte{familyOf(a)}) }

// loadAddress loads the source or the destination of a packet in a's family.
func loadAddress(a netip.Addr, source bool) *expr.Payload {
	load := &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: 24, Len: 16}
	if a.Is4() {
		load.Offset, load.Len = 16, 4
	}
	if source {
		load.Offset -= load.Len
	}
	return load
}

func within(p netip.Prefix, source bool) step {
	load := loadAddress(p.Addr(), source)
	return append(family(p.Addr()), load,
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: load.Len, Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen()), Xor: make([]byte, load.Len)},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: p.Masked().Addr().AsSlice()})
}

func from(p netip.Prefix) step { return within(p, true) }
func to(p netip.Prefix) step   { return within(p, false) }

func loadPort(register uint32) *expr.Payload {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}
}

func toPort(port uint16) step { return equal(loadPort(1), portBytes(port)) }

// toMember matches a destination that is in a set of addresses and ports. Port 0 stands for all.
func toMember(set *nftables.Set, a netip.Addr, anyPort bool) step {
	address := loadAddress(a, false)
	next := unix.NFT_REG32_00 + address.Len/4
	var port expr.Any = loadPort(next)
	if anyPort {
		port = &expr.Immediate{Register: next, Data: portBytes(0)}
	}
	return append(family(a), address, port, &expr.Lookup{SourceRegister: 1, SetName: set.Name, SetID: set.ID})
}

func connectionHas(key expr.CtKey, bits uint32) step {
	return step{
		&expr.Ct{Key: key, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: u32(bits), Xor: u32(0)},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: u32(0)},
	}
}

func setMark(mark uint32) step {
	return step{&expr.Immediate{Register: 1, Data: u32(mark)}, &expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1}}
}

func divertTo(a netip.Addr, port uint16) step {
	return append(family(a), &expr.Immediate{Register: 1, Data: a.AsSlice()}, &expr.Immediate{Register: 2, Data: portBytes(port)},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(familyOf(a)), RegAddrMin: 1, RegProtoMin: 2})
}

func goTo(chain string) step { return step{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }
func jump(chain string) step { return step{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

var (
	accept = step{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop   = step{&expr.Verdict{Kind: expr.VerdictDrop}}
	back   = step{&expr.Verdict{Kind: expr.VerdictReturn}}
	tcp    = protocol(unix.IPPROTO_TCP)
	udp    = protocol(unix.IPPROTO_UDP)
)

// addRefusal adds the chain refuse, which fails a connection at once.
func (r *ruleset) addRefusal() step {
	rule := r.chain("refuse", "", nil, 0)
	rule(tcp, step{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	rule(step{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}})
	return goTo("refuse")
}
