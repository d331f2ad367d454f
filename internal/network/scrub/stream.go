package scrub

import (
	"bytes"
	"slices"
)

// Masker masks a stream that comes in pieces, wherever the pieces are cut.
//
// It holds bytes back only from a whole anchor on, until enough have come to tell. So a piece that happens to end as a form
// begins is not delayed, and a form that is cut inside its anchor shows those few bytes.
type Masker struct {
	current func() *Set
	// tail is the end of the stream so far, from where a form may have begun. Its first released bytes have been returned.
	tail     []byte
	released int
}

// NewMasker returns a Masker for one stream. It asks for the set at each piece, since a stream can outlast a key.
func NewMasker(current func() *Set) *Masker {
	return &Masker{current: current}
}

// Next takes the next piece, which it may change, and returns the bytes that can be passed on.
func (m *Masker) Next(piece []byte) []byte {
	data := piece
	if len(m.tail) > 0 {
		data = slices.Concat(m.tail, piece)
	}
	set := m.current()
	set.Mask(data)

	start, hold := set.findUnfinished(data)
	end := len(data)
	if hold {
		end = max(start, m.released)
	}
	passed := data[m.released:end]
	m.tail = bytes.Clone(data[start:])
	m.released = end - start
	return passed
}

// Flush returns the bytes that are held back. Call it only where a message has ended in order: one that was cut off may end
// in most of a form.
func (m *Masker) Flush() []byte {
	held := m.tail[m.released:]
	m.tail = nil
	m.released = 0
	return held
}

// findUnfinished returns the first index at which a form may begin that data has only a part of, or else its length.
// hasAnchor is whether that part has the form's whole anchor.
func (s *Set) findUnfinished(data []byte) (start int, hasAnchor bool) {
	window := max(0, len(data)-s.longest())
	window += s.startOfFinalRun(data[window:])

	start = len(data)
	for _, f := range s.forms {
		anchor := f.anchor()
		from := max(window, len(data)-len(f.text)+1)
		if i := bytes.Index(data[from:], anchor); i >= 0 {
			start = min(start, from+i)
			hasAnchor = true
			continue
		}
		for i := max(from, len(data)-len(anchor)+1); i < start; i++ {
			if bytes.HasPrefix(anchor, data[i:]) {
				start = i
			}
		}
	}
	return start, hasAnchor
}

// Finder finds texts in a stream that comes in pieces. It changes nothing, and holds nothing back.
type Finder struct {
	set   *Set
	tail  []byte
	names []string
}

// NewFinder returns a Finder for one stream.
func (s *Set) NewFinder() *Finder {
	return &Finder{set: s}
}

// Next takes the next piece, and returns the names of the texts that the stream has not had before.
func (f *Finder) Next(piece []byte) []string {
	if len(f.tail) > 0 {
		piece = slices.Concat(f.tail, piece)
	}
	known := len(f.names)
	f.names = f.set.Find(f.names, piece)

	start, _ := f.set.findUnfinished(piece)
	f.tail = bytes.Clone(piece[start:])
	return slices.Clone(f.names[known:])
}
