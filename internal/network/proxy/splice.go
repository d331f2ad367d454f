package proxy

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A transfer that is fast enough for the proxy's CPU time to matter is moved with splice(2), which copies nothing, and in
// batches, which saves most wake-ups.
const (
	// A transfer is fast once it has moved fastBytes within fastPeriod.
	fastBytes  = 512 << 10
	fastPeriod = 10 * time.Millisecond
	// batchSize is how much a fast transfer waits for, but for no longer than batchTimeout.
	batchSize    = 512 << 10
	batchTimeout = time.Millisecond

	// pipeCount is how many transfers can be spliced at once. Others are copied meanwhile.
	pipeCount = 4
	pipeSize  = 1 << 20
)

// rateMeter tells when a transfer has become fast.
type rateMeter struct {
	since time.Time
	bytes int64
}

func (m *rateMeter) isFast(moved int64) bool {
	if now := time.Now(); now.Sub(m.since) > fastPeriod {
		*m = rateMeter{since: now}
	}
	m.bytes += moved
	return m.bytes >= fastBytes
}

// kernelPipe is a pipe(2) that data is spliced through.
type kernelPipe struct {
	readEnd, writeEnd int
}

// pipePool has the pipes that are not in use. They are all empty.
type pipePool chan kernelPipe

func newPipePool() (pipePool, error) {
	pool := make(pipePool, pipeCount)
	for range pipeCount {
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
			return nil, os.NewSyscallError("pipe2", err)
		}
		// A pipe of the default size only takes more system calls.
		_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, pipeSize)
		pool <- kernelPipe{readEnd: ends[0], writeEnd: ends[1]}
	}
	return pool, nil
}

// discard empties a pipe, so that no connection gets another's data.
func (k kernelPipe) discard() {
	buffer := buffers.Get().(*[copySize]byte)
	defer buffers.Put(buffer)
	for {
		if n, _ := unix.Read(k.readEnd, buffer[:]); n <= 0 {
			return
		}
	}
}

// spliceWhileFast forwards up to limit bytes. It returns early when the transfer slows down, and at anything unusual, such
// as the sender's FIN or urgent data, which copySome then deals with.
func (p *socketPipe) spliceWhileFast(limit int64) (moved int64, err error) {
	var pipe kernelPipe
	select {
	case pipe = <-p.pipes:
		defer func() { p.pipes <- pipe }()
	default:
		return 0, nil
	}

	p.setWatermarks(batchSize, pipeSize)
	defer p.setWatermarks(1, 0)
	defer p.src.SetReadDeadline(time.Time{}) //nolint:errcheck // It fails only if the socket is closed.
	defer func() { p.meter = rateMeter{} }()

	for limit-moved >= batchSize {
		n, err := p.spliceIn(pipe, min(limit-moved, pipeSize))
		if n == 0 {
			return moved, err
		}
		if err := p.spliceOut(pipe, n); err != nil {
			pipe.discard()
			return moved, &writeError{err}
		}
		moved += n
		p.window.use(n)
	}
	return moved, nil
}

// setWatermarks sets how much the sender's socket must have before it wakes the proxy, and how much the receiver's takes
// that it cannot send yet. For the latter, 0 means the network namespace's default.
func (p *socketPipe) setWatermarks(received, unsent int) {
	setOption(p.srcRaw, unix.SOL_SOCKET, unix.SO_RCVLOWAT, received)
	setOption(p.dstRaw, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, unsent)
}

// spliceIn waits for a batch, and moves what has come into the pipe. It returns 0 if that is nothing.
func (p *socketPipe) spliceIn(pipe kernelPipe, limit int64) (int64, error) {
	_ = p.src.SetReadDeadline(time.Now().Add(batchTimeout))
	err := p.srcRaw.Read(func(fd uintptr) bool { return isReady(fd, unix.POLLIN) })
	if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		return 0, err
	}

	var n int64
	var spliceErr error
	err = p.srcRaw.Control(func(fd uintptr) {
		n, spliceErr = unix.Splice(int(fd), nil, pipe.writeEnd, nil, int(limit), unix.SPLICE_F_NONBLOCK)
	})
	if errors.Is(spliceErr, unix.EAGAIN) {
		return 0, nil
	}
	return max(n, 0), errors.Join(err, spliceErr)
}

// spliceOut moves n bytes from the pipe to the receiver.
func (p *socketPipe) spliceOut(pipe kernelPipe, n int64) error {
	var spliceErr error
	err := p.dstRaw.Write(func(fd uintptr) bool {
		for n > 0 {
			var sent int64
			sent, spliceErr = unix.Splice(pipe.readEnd, nil, int(fd), nil, int(n), unix.SPLICE_F_NONBLOCK)
			if spliceErr != nil {
				return !errors.Is(spliceErr, unix.EAGAIN)
			}
			n -= sent
		}
		return true
	})
	return errors.Join(err, spliceErr)
}
