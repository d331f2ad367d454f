package agent

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// streams matches the connections that the host opens with the calls that name their keys. Either may arrive first.
type streams struct {
	mu      sync.Mutex
	pending map[protocol.Key]chan net.Conn
}

// channel returns the channel through which the stream with the given key is handed over.
func (s *streams) channel(key protocol.Key) chan net.Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending == nil {
		s.pending = map[protocol.Key]chan net.Conn{}
	}
	if s.pending[key] == nil {
		s.pending[key] = make(chan net.Conn, 1)
	}
	return s.pending[key]
}

func (s *streams) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			continue
		}
		go func() {
			key, err := protocol.ReadKey(conn)
			if err != nil {
				_ = conn.Close()
				return
			}
			s.channel(key) <- conn
		}()
	}
}

// take waits for the stream with the given key. It returns nil for the key zero.
func (s *streams) take(ctx context.Context, key protocol.Key) (net.Conn, error) {
	if key == 0 {
		return nil, nil
	}
	select {
	case conn := <-s.channel(key):
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.pending, key)
		return conn, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// takeAll waits for the streams with the given keys.
func (s *streams) takeAll(ctx context.Context, keys []protocol.Key) ([]net.Conn, error) {
	var taken []net.Conn
	for _, key := range keys {
		stream, err := s.take(ctx, key)
		if err != nil {
			return nil, err
		}
		taken = append(taken, stream)
	}
	return taken, nil
}
