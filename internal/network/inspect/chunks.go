package inspect

import (
	"bytes"
	"regexp"
	"strconv"
)

// chunkHeader matches the line before a chunk. It is strict, because parsers disagree on where a looser one ends.
var chunkHeader = regexp.MustCompile(`^([[:xdigit:]]{1,15})[ \t]*(;[^\r\n]*)?\r\n$`)

// passChunks forwards a body in HTTP/1.1's chunked encoding, with its trailers.
func (s *stream) passChunks() error {
	malformed := func() error { return unnamed("its chunked HTTP body is malformed") }
	for {
		line, err := s.peekLineAt(0)
		if err != nil {
			return err
		}
		match := chunkHeader.FindSubmatch(line)
		if match == nil {
			return malformed()
		}
		size, _ := strconv.ParseInt(string(match[1]), 16, 64) // Fifteen digits always fit.
		s.accept(len(line))

		if size == 0 {
			trailers, err := s.peekHeaders()
			if err == nil && bytes.Count(trailers, []byte("\n")) != bytes.Count(trailers, []byte("\r\n")) {
				return malformed()
			}
			s.accept(len(trailers))
			return err
		}

		if err := s.pass(size); err != nil {
			return err
		}
		end, err := s.peek(2)
		if err != nil {
			return err
		}
		if string(end) != "\r\n" {
			return malformed()
		}
		s.accept(len(end))
	}
}
