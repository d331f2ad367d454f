package proxy

import (
	"context"
	"fmt"

	"github.com/florianl/go-nflog/v2"
	"github.com/mdlayher/netlink"

	"github.com/bulkhead-runtime/bulkhead/internal/network/packet"
)

// nflogBufferSize is room for the first packets of some thousands of flows. The kernel doubles it.
const nflogBufferSize = 4 << 20

// watchNewFlows decides the packets that the gateway's rules log, for as long as the process runs. No packet comes until
// the sandbox runs, which is after the proxy has entered its jail.
func (p *proxy) watchNewFlows() error {
	onError := func(err error) { p.fail(fmt.Errorf("read packets from NFLOG: %w", err)) }
	_, err := subscribeNFLOG(context.Background(), p.handlePacket, onError)
	return err
}

// subscribeNFLOG binds to the NFLOG group in the calling thread's network namespace. A goroutine then calls onPacket with
// each logged IP packet, until ctx ends or reading fails, which it reports to onError. Closing the result
// waits for ctx to end.
//
// No packet may be logged until it returns. The library binds the group and then sets the copy mode on the same
// socket, and would take a packet that arrived in between for the kernel's acknowledgement.
func subscribeNFLOG(ctx context.Context, onPacket func([]byte), onError func(error)) (*nflog.Nflog, error) {
	conn, err := nflog.Open(&nflog.Config{Group: packet.NFLOGGroup, Copymode: nflog.CopyPacket})
	if err != nil {
		return nil, err
	}

	// When a flood fills the socket's buffer, the kernel drops messages, and by default fails the next read with
	// ENOBUFS. That must not stop the proxy: a packet that it does not get is lost, and its sender tries again.
	err = conn.SetOption(netlink.NoENOBUFS, true)
	if err == nil {
		err = conn.Con.SetReadBuffer(nflogBufferSize)
	}
	if err != nil {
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
