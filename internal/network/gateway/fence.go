package gateway

import (
	"crypto/rand"
	"encoding/binary"
	"errors"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// fenceSandbox limits the sockets that are in the sandbox's own namespace: on runc
// the workload's, and on any backend those of Docker's resolver. It returns the
// mark that lets the gateway reach that resolver, which no workload can read.
func (g *gateway) fenceSandbox() (secret uint32, err error) {
	if g.SharedStack && g.Enforced == policy.EgressOpen || !g.SharedStack && !g.Docker {
		return 0, nil
	}
	var random [4]byte
	rand.Read(random[:])
	secret = binary.NativeEndian.Uint32(random[:]) | 1
	return secret, inSandbox(func() error {
		r, err := newRuleset()
		if err != nil {
			return err
		}
		g.fence = r
		refuse := r.addRefusal()
		output := r.chain("output", nftables.ChainTypeFilter, nftables.ChainHookOutput, 0)
		if g.SharedStack {
			output(meta(expr.MetaKeyOIFGROUP, u32(ownGroup)), accept)
			// Docker's resolver would ask any name upstream, from the node's namespace if need be.
			output(meta(expr.MetaKeyMARK, u32(secret)), to(single(network.DockerResolver)), setMark(0), accept)
			output(to(single(network.DockerResolver)), refuse)
			// Or else a raw frame on the loopback interface could reach it.
			err = errors.Join(sysctl("ipv4/conf/all/route_localnet", "0"), sysctl("ipv4/conf/lo/route_localnet", "0"))
		}
		// Under a stack of the sandbox's own, no answer would come back here. Docker's
		// resolver then fails at once, and the gateway asks the next one.
		const loopbackIndex = 1
		output(not(meta(expr.MetaKeyOIF, u32(loopbackIndex))), refuse)
		return errors.Join(err, r.commit())
	})
}

func (g *gateway) removeFence() error {
	if g.fence == nil {
		return nil
	}
	g.fence.conn.DelTable(g.fence.table)
	return g.fence.conn.Flush()
}
