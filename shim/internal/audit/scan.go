package audit

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
)

const (
	readSize = 256 << 10
	// maxLine is the most of one line that is read. Earlier releases put no limit on a record.
	maxLine = 16 << 20
)

// recordStart is how each record begins. No string can hold it, since its quotes would be escaped.
var recordStart = []byte(`{"version":`)

// position is how far a file has been read.
type position struct {
	offset int64
	lines  int
}

// scanner splits files into entries.
type scanner struct {
	visit func(*Entry) error
	// needle is text that a line must have to be decoded. If it is empty, all are.
	needle []byte
	// buffer grows to maxLine if a line needs that.
	buffer  []byte
	entry   Entry
	decoder decoder

	file string
	at   *position
}

// visitError is an error of the visitor's, and not of the file.
type visitError struct{ error }

// scan visits the lines of r, which is at position at, and moves that past them. A last line with no newline may
// still be being written. Unless final is set, it is left for a later scan if it is not a whole record.
func (s *scanner) scan(ctx context.Context, r io.Reader, file string, at *position, final bool) error {
	s.file, s.at = file, at
	filled := 0
	for ctx.Err() == nil {
		searched := filled // this much has no newline
		if filled == maxLine {
			rest, err := s.overlongLine(ctx, r)
			if err != nil {
				return err
			}
			filled, searched = rest, 0
		}
		s.makeRoom(filled)
		n, readErr := r.Read(s.buffer[filled:min(filled+readSize, len(s.buffer))])
		filled += n
		if last := bytes.LastIndexByte(s.buffer[searched:filled], '\n'); last >= 0 {
			end := searched + last + 1
			if err := s.lines(s.buffer[:end]); err != nil {
				return err
			}
			filled = copy(s.buffer, s.buffer[end:filled])
		}
		if errors.Is(readErr, io.EOF) {
			return s.lastLine(s.buffer[:filled], final)
		}
		if readErr != nil {
			return readErr
		}
	}
	return ctx.Err()
}

func (s *scanner) makeRoom(filled int) {
	switch {
	case s.buffer == nil:
		s.buffer = make([]byte, readSize)
	case filled == len(s.buffer):
		larger := make([]byte, maxLine)
		copy(larger, s.buffer)
		s.buffer = larger
	}
}

// lines takes text that ends with a newline.
func (s *scanner) lines(text []byte) error {
	s.at.offset += int64(len(text))
	anchor := rarestByte(s.needle, text)
	for len(text) > 0 {
		found := indexFrom(text, s.needle, anchor)
		if found < 0 {
			s.at.lines += bytes.Count(text, []byte{'\n'})
			return nil
		}
		end := bytes.IndexByte(text, '\n')
		if end < found {
			start := bytes.LastIndexByte(text[:found], '\n') + 1
			s.at.lines += bytes.Count(text[:start], []byte{'\n'})
			text = text[start:]
			end = bytes.IndexByte(text, '\n')
		}
		s.at.lines++
		if err := s.line(text[:end], false); err != nil {
			return err
		}
		text = text[end+1:]
	}
	return nil
}

// rarestByte returns the index of the needle's byte that the start of text has least often.
func rarestByte(needle, text []byte) (rarest int) {
	var counts [256]int
	for _, b := range text[:min(len(text), 2048)] {
		counts[b]++
	}
	for i, b := range needle {
		if counts[b] < counts[needle[rarest]] {
			rarest = i
		}
	}
	return rarest
}

// indexFrom is bytes.Index, but looks for the needle's byte at anchor first. bytes.Index looks for its first byte,
// and is several times slower if that is as common as a quote is here.
func indexFrom(text, needle []byte, anchor int) int {
	if len(needle) == 0 {
		return 0
	}
	for start := 0; start+len(needle) <= len(text); start++ {
		skipped := bytes.IndexByte(text[start+anchor:], needle[anchor])
		if skipped < 0 {
			break
		}
		start += skipped
		if text[start] == needle[0] && bytes.HasPrefix(text[start:], needle) {
			return start
		}
	}
	return -1
}

func (s *scanner) lastLine(line []byte, final bool) error {
	if len(line) == 0 || !final && !json.Valid(line) {
		return nil
	}
	return s.unendedLine(line, int64(len(line)), false)
}

// unendedLine takes the start of a line, or all of it, and moves on by size, which is short of the newline.
func (s *scanner) unendedLine(line []byte, size int64, cut bool) error {
	s.at.offset += size
	if !bytes.Contains(line, s.needle) {
		return nil
	}
	s.at.lines++
	err := s.line(line, cut)
	s.at.lines-- // it is counted when its newline comes
	return err
}

// overlongLine takes the line that fills the buffer, and discards the rest of it. It leaves in the buffer what it
// has read after that, and returns how much.
func (s *scanner) overlongLine(ctx context.Context, r io.Reader) (int, error) {
	if err := s.unendedLine(s.buffer, maxLine, true); err != nil {
		return 0, err
	}
	for ctx.Err() == nil {
		n, err := r.Read(s.buffer[:readSize])
		if end := bytes.IndexByte(s.buffer[:n], '\n'); end >= 0 {
			s.at.offset += int64(end)
			return copy(s.buffer, s.buffer[end:n]), nil
		}
		s.at.offset += int64(n)
		if errors.Is(err, io.EOF) {
			return 0, nil
		}
		if err != nil {
			return 0, err
		}
	}
	return 0, ctx.Err()
}

// line visits one line. cut is whether it is only the start of one.
func (s *scanner) line(line []byte, cut bool) error {
	// A writer leaves spaces in place of a record that did not fit.
	line = bytes.TrimSpace(line)
	if len(line) == 0 {
		return nil
	}
	e := &s.entry
	*e = Entry{Line: line, File: s.file, Number: s.at.lines}
	err := s.decoder.decode(line, &e.Record)
	if err == nil && e.Event != "" {
		return s.emit()
	}
	// A record can follow the fragment that a shim left when the disk was full.
	if start := bytes.LastIndex(line, recordStart); start > 0 && !cut {
		*e = Entry{Line: line[:start], File: s.file, Number: s.at.lines, Damaged: true}
		if err := s.emit(); err != nil {
			return err
		}
		return s.line(line[start:], false)
	}
	tooLarge := cut || errors.Is(err, errTooManyEntries)
	e.Damaged = e.Event == "" || !tooLarge
	if !e.Damaged {
		e.Truncated = true
		abridged, err := e.marshalWithinLimit()
		e.Line, e.Damaged = abridged, err != nil
	}
	return s.emit()
}

func (s *scanner) emit() error {
	if err := s.visit(&s.entry); err != nil {
		return visitError{err}
	}
	return nil
}
