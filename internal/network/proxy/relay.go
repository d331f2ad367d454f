package proxy

import (
	"container/list"
	"context"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network/packet"
)

const (
	// maxConnections is below the number of the gateway's ephemeral ports.
	maxConnections = 12_000
	// reservedFDs is for everything but the two sockets of each connection.
	reservedFDs = 2*maxQueries + maxDNSConnections + 256
	// memoryPerConnection is how much of the sandbox's memory limit one connection is reckoned at. That is about twice what
	// an idle one takes, so that the workload gets an error before the OOM killer picks the proxy.
	memoryPerConnection = 32 << 10

	// sweepInterval is how often connections are checked for a client that has gone.
	sweepInterval = 10 * time.Second
)

// relay holds the connections that pass through the proxy.
type relay struct {
	*proxy
	// limit is the most connections that can be open.
	limit   int
	pipes   pipePool
	windows *windowPool
	batches *batchPool

	// mu guards the fields below, and those of each connection that say so.
	mu  sync.Mutex
	all map[*connection]struct{}
	// byFlow has the latest connection of each flow.
	byFlow map[packet.Flow]*connection
	// ready has the connections that have reached their server and wait for their client, by the address that it dialled.
	ready map[netip.AddrPort][]*connection
	// halfClosed has the connections whose uploads have ended with a FIN, oldest first.
	halfClosed list.List
	// intercepted counts the connections that package intercept serves.
	intercepted int
	// sweeping is whether the timer for the next sweep is set.
	sweeping bool
}

func newRelay(p *proxy) *relay {
	return &relay{
		proxy:   p,
		limit:   maxConnections,
		windows: newWindowPool(p.config.MemoryLimit),
		batches: newBatchPool(p.config.MemoryLimit),
		all:     map[*connection]struct{}{},
		byFlow:  map[packet.Flow]*connection{},
		ready:   map[netip.AddrPort][]*connection{},
	}
}

// prepare gets the resources that the proxy cannot get once it is in its jail.
func (r *relay) prepare() error {
	const neededFDs = 2*maxConnections + reservedFDs
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	// Go has raised the soft limit to the hard one. A host that is itself a container may not allow more.
	if limit.Cur < neededFDs {
		if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: neededFDs, Max: neededFDs}); err != nil {
			fds := int(limit.Cur)
			r.limit = max(fds-reservedFDs, fds/2) / 2
		}
	}
	if memory := r.config.MemoryLimit; memory > 0 {
		r.limit = min(r.limit, int(memory/memoryPerConnection))
	}

	var err error
	r.pipes, err = newPipePool()
	return err
}

// listen opens the listener on one of the gateway's addresses, and returns the function that serves it.
func (r *relay) listen(address netip.Addr) (func() error, error) {
	listener, err := listenTCP(netip.AddrPortFrom(address, RelayPort))
	if err != nil {
		return nil, err
	}
	return func() error {
		for {
			client, err := listener.Accept()
			if err != nil {
				return fmt.Errorf("accept connections to relay: %w", err)
			}
			r.accept(client.(*net.TCPConn), address.Is4())
		}
	}, nil
}

// open starts to connect to the server. The client's SYN gets its verdict when that has succeeded or failed.
func (r *relay) open(s *settings, c *connection) {
	c.lifetime, c.cancel = context.WithCancel(context.Background())
	c.relay = r
	if !r.add(c) {
		c.cancel()
		r.reportFailure(c.destination, fmt.Sprintf("the sandbox has %d relayed connections open, which is its limit", r.limit))
		c.answerSYN(packet.Refuse)
		reset(c.client)
		return
	}
	go c.connect(c.lifetime, s)
}

func (r *relay) add(c *connection) bool {
	r.mu.Lock()
	defer r.mu.Unlock()

	// A FIN does not say whether the client still reads. Most often it has closed its socket, and the server has yet to
	// notice. Such connections must not keep new ones out.
	if oldest := r.halfClosed.Front(); oldest != nil && len(r.all) >= r.limit {
		oldest.Value.(*connection).abandonLocked()
	}
	if len(r.all) >= r.limit {
		return false
	}

	r.all[c] = struct{}{}
	r.byFlow[c.flow] = c
	if !r.sweeping {
		r.sweeping = true
		time.AfterFunc(sweepInterval, r.sweep)
	}
	return true
}

// removeLocked forgets a connection. It may be called more than once.
func (r *relay) removeLocked(c *connection) {
	delete(r.all, c)
	if r.byFlow[c.flow] == c {
		delete(r.byFlow, c.flow)
	}
	if c.halfClosed != nil {
		r.halfClosed.Remove(c.halfClosed)
	}
	r.unreadyLocked(c)
}

func (r *relay) unreadyLocked(c *connection) {
	if c.readySince.IsZero() {
		return
	}
	c.readySince = time.Time{}

	address := c.flow.Destination
	r.ready[address] = slices.DeleteFunc(r.ready[address], func(other *connection) bool { return other == c })
	if len(r.ready[address]) == 0 {
		delete(r.ready, address)
	}
}

// handleRepeatedSYN reports whether a SYN is a retransmission of one that is being dealt with.
func (r *relay) handleRepeatedSYN(syn packet.Packet) bool {
	r.mu.Lock()
	c := r.byFlow[syn.Flow]
	isRepeat := c != nil && c.syn != nil && c.syn.Sequence() == syn.Sequence()
	wasLost := isRepeat && !c.readySince.IsZero()
	r.mu.Unlock()

	if wasLost {
		syn.Inject(r.injector, packet.Relay)
	}
	return isRepeat
}

func (r *relay) accept(client *net.TCPConn, isIPv4 bool) {
	address, err := originalDestination(client, isIPv4)
	if err != nil {
		reset(client)
		return
	}
	flow := packet.Flow{
		Protocol:    syscall.IPPROTO_TCP,
		Source:      client.RemoteAddr().(*net.TCPAddr).AddrPort(),
		Destination: address,
	}
	if !r.attach(client, flow) {
		r.handleEarlyClient(client, flow)
	}
}

// attach starts relaying between a client and the server that was connected to for it. It reports whether there is one.
func (r *relay) attach(client *net.TCPConn, flow packet.Flow) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	candidates := r.ready[flow.Destination]
	if len(candidates) == 0 {
		return false
	}
	// NAT changes the source port if the sandbox uses it toward two servers at once. Any connection to the right server
	// serves then.
	c := r.byFlow[flow]
	if c == nil || c.readySince.IsZero() {
		c = candidates[len(candidates)-1]
	}

	r.unreadyLocked(c)
	c.client = client
	c.start()
	return true
}

// endDisallowedLocked ends the connections that the current settings do not allow, and returns their number.
func (r *relay) endDisallowedLocked() (ended int) {
	s := r.current.Load()
	for c := range r.all {
		if !c.isAllowedLocked(s) {
			c.abortLocked()
			ended++
		}
	}
	return ended
}

// sweep ends the connections whose clients have gone unnoticed. That happens while the proxy does not read from a client,
// because it has sent its FIN, or because its server does not read.
func (r *relay) sweep() {
	r.mu.Lock()
	connections := slices.Collect(maps.Keys(r.all))
	r.sweeping = len(connections) > 0
	if r.sweeping {
		time.AfterFunc(sweepInterval, r.sweep)
	}
	r.mu.Unlock()

	for _, c := range connections {
		c.sweep()
	}
}
