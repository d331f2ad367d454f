package proxy

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"

	"github.com/miekg/dns"
)

// resolverSocket is an inherited UDP socket that is connected to a DNS server in another network namespace. The proxy
// cannot open sockets there, so all queries to that server share this one.
type resolverSocket struct {
	file *os.File

	mu sync.Mutex
	// waiting has the channel of each query in progress. It gets the answer, or is closed if the server is down.
	waiting map[queryKey]chan *dns.Msg
}

type queryKey struct {
	id       uint16
	question dns.Question
}

func keyOf(message *dns.Msg) queryKey {
	question := message.Question[0]
	question.Name = strings.ToLower(question.Name)
	return queryKey{id: message.Id, question: question}
}

func (r *resolver) addSocket(fd int) *resolverSocket {
	socket := &resolverSocket{file: os.NewFile(uintptr(fd), "resolver"), waiting: map[queryKey]chan *dns.Msg{}}
	r.sockets[fd] = socket
	return socket
}

func (s *resolverSocket) exchange(ctx context.Context, query *dns.Msg) (*dns.Msg, error) {
	query = query.Copy()
	answers := make(chan *dns.Msg, 1)
	s.mu.Lock()
	for s.waiting[keyOf(query)] != nil {
		query.Id = dns.Id()
	}
	s.waiting[keyOf(query)] = answers
	s.mu.Unlock()
	defer s.take(keyOf(query))

	packed, err := query.Pack()
	if err != nil {
		return nil, err
	}
	if _, err := s.file.Write(packed); err != nil {
		return nil, err
	}

	select {
	case answer, ok := <-answers:
		if !ok {
			return nil, syscall.ECONNREFUSED
		}
		return answer, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// take removes a query, and returns its channel or nil.
func (s *resolverSocket) take(key queryKey) chan *dns.Msg {
	s.mu.Lock()
	defer s.mu.Unlock()
	answers := s.waiting[key]
	delete(s.waiting, key)
	return answers
}

// readAnswers returns only if the socket is of no more use.
func (s *resolverSocket) readAnswers() error {
	buffer := make([]byte, dns.DefaultMsgSize)
	for {
		n, err := s.file.Read(buffer)
		if errors.Is(err, syscall.EBADF) {
			return fmt.Errorf("read a DNS server's answers: %w", err)
		}
		if _, isICMPError := errors.AsType[syscall.Errno](err); isICMPError {
			s.failAll()
			continue
		}

		answer := new(dns.Msg)
		if answer.Unpack(buffer[:n]) != nil || !answer.Response || len(answer.Question) != 1 {
			continue
		}
		if answers := s.take(keyOf(answer)); answers != nil {
			answers <- answer
		}
	}
}

func (s *resolverSocket) failAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, answers := range s.waiting {
		close(answers)
	}
	clear(s.waiting)
}
