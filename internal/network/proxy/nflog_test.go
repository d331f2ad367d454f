package proxy

import (
	"context"
	"errors"
	"net"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network/packet"
)

// enterNewNamespace moves the test's goroutine to an empty network namespace. Its thread ends with the test.
func enterNewNamespace(t *testing.T) {
	runtime.LockOSThread()
	err := unix.Unshare(unix.CLONE_NEWNET)
	if errors.Is(err, unix.EPERM) {
		t.Skip("creating a network namespace needs root")
	}
	require.NoError(t, err)
	require.NoError(t, netns.LoopbackUp())
}

func logAllOutput(t *testing.T) {
	conn, err := nftables.New()
	require.NoError(t, err)
	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "test"})
	chain := conn.AddChain(&nftables.Chain{
		Table:    table,
		Name:     "output",
		Type:     nftables.ChainTypeFilter,
		Hooknum:  nftables.ChainHookOutput,
		Priority: nftables.ChainPriorityFilter,
	})
	log := &expr.Log{Key: 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_QTHRESHOLD, Group: packet.NFLOGGroup, QThreshold: 1}
	conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{log}})
	require.NoError(t, conn.Flush())
}

func TestNFLOGReaderSurvivesAFullSocketBuffer(t *testing.T) {
	const floodPackets, floodPort, markerPort = 1000, 7, 9
	enterNewNamespace(t)

	logAllOutput(t)

	// The reader stalls on its first packet until the flood is over.
	floodOver, endFlood := context.WithCancel(t.Context())
	defer endFlood()
	var floodSeen atomic.Int32
	var markerSeen atomic.Bool
	onPacket := func(data []byte) {
		<-floodOver.Done()
		if logged, _ := packet.Parse(data); logged.Destination.Port() == markerPort {
			markerSeen.Store(true)
		} else {
			floodSeen.Add(1)
		}
	}
	readErrors := make(chan error, 1)
	conn, err := subscribeNFLOG(t.Context(), onPacket, func(err error) { readErrors <- err })
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.Con.SetReadBuffer(16<<10))

	sender, err := net.ListenUDP("udp4", nil)
	require.NoError(t, err)
	defer sender.Close()
	sendTo := func(port int) {
		_, err := sender.WriteToUDP([]byte("x"), &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
		assert.NoError(t, err)
	}

	for range floodPackets {
		sendTo(floodPort)
	}
	endFlood()

	// The marker is sent again and again, because it is dropped too for as long as the buffer is full.
	assert.Eventually(t, func() bool {
		sendTo(markerPort)
		return markerSeen.Load()
	}, 10*time.Second, 10*time.Millisecond, "the reader has stopped")
	assert.Empty(t, readErrors)
	assert.Positive(t, floodSeen.Load())
	assert.Less(t, int(floodSeen.Load()), floodPackets, "the flood did not fill the buffer")
}
