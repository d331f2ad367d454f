package gateway

import (
	"context"

	"github.com/florianl/go-nflog/v2"
	"github.com/mdlayher/netlink"
)

// The forward chain's log rule uses these.
const (
	nflogGroup = 1
	// nflogSnaplen is how much of a packet is copied, which is enough for its IP and transport headers.
	nflogSnaplen          = 128
	nflogPacketsPerSecond = 1000
)

// watchLoggedPackets reports the packets that the forward chain logs, for as long as the process runs.
func (g *gateway) watchLoggedPackets() error {
	onError := func(err error) { g.fail("read logged packets from NFLOG", err) }
	_, err := subscribeNFLOG(context.Background(), g.reportPacket, onError)
	return err
}

// subscribeNFLOG binds to nflogGroup in the calling thread's network namespace. A goroutine then calls onPacket with
// the start of each logged IP packet, until ctx ends or reading fails, which it reports to onError. Closing the result
// waits for ctx to end.
//
// No packet may be logged until it returns. The library binds the group and then sets the copy mode on the same
// socket, and would take a packet that arrived in between for the kernel's acknowledgement.
func subscribeNFLOG(ctx context.Context, onPacket func([]byte), onError func(error)) (*nflog.Nflog, error) {
	conn, err := nflog.Open(&nflog.Config{Group: nflogGroup, Copymode: nflog.CopyPacket})
	if err != nil {
		return nil, err
	}

	// When a flood fills the socket's buffer, the kernel drops messages, and by default fails the next read with
	// ENOBUFS. That must not stop the gateway: the packets have been filtered whether or not they are logged.
	if err := conn.SetOption(netlink.NoENOBUFS, true); err != nil {
		_ = conn.Close()
		return nil, err
	}

	// The library's callbacks return these.
	const keepReading, stopReading = 0, 1
	handleMessage := func(message nflog.Attribute) int {
		if message.Payload != nil {
			onPacket(*message.Payload)
		}
		return keepReading
	}
	handleError := func(err error) int {
		onError(err)
		return stopReading
	}
	if err := conn.RegisterWithErrorFunc(ctx, handleMessage, handleError); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}
