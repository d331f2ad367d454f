package monitor

import (
	"hash/maphash"
	"math/bits"
	"slices"
	"strings"
)

const (
	// minValueLen is the length of the shortest value that is redacted. Shorter ones would match too much ordinary text.
	minValueLen = 6
	// maxPrefixLen is how many bytes of a value are compared. Text that starts with them is hidden for the whole length
	// of the value. It must not exceed the 64 bits of a valueSet.prefixLengths entry.
	maxPrefixLen = 64
	// maxValues bounds the memory of a valueSet, to which every exec can add. Beyond it, all text is redacted.
	maxValues = 200_000

	detailTooManyValues = "all text is redacted, " +
		"because the container and its execs have set over 200,000 different environment values"
)

// nonSecretVariables are not redacted. They hold no secrets, and their values are part of many paths.
var nonSecretVariables = []string{"PATH", "HOME", "PWD", "TERM", "LANG", "LC_ALL", "HOSTNAME", "USER", "SHELL", "TMPDIR"}

var valueSeed = maphash.MakeSeed()

// valueSet finds the values of environment variables in a text, in time that is independent of their number.
// It stores hashes rather than whole values. A hash collision only hides some text needlessly.
type valueSet struct {
	// prefixLengths maps the leading bytes of values to a bit set. Bit n-1 is set if a prefix of n bytes starts with them.
	prefixLengths map[[minValueLen]byte]uint64
	// lengths maps the hash of a prefix to the length of the longest value with that prefix.
	lengths map[uint64]int
	// overflowed is set once a value could not be added because of maxValues.
	overflowed bool
}

func (s *valueSet) add(env []string) {
	if s.lengths == nil {
		s.prefixLengths = map[[minValueLen]byte]uint64{}
		s.lengths = map[uint64]int{}
	}
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		if !slices.Contains(nonSecretVariables, name) {
			// A value that was read from a file often ends in a newline, which the program strips before use.
			s.addValue(value)
			s.addValue(strings.TrimSpace(value))
		}
	}
}

func (s *valueSet) addValue(value string) {
	if len(value) < minValueLen {
		return
	}
	prefix := value[:min(len(value), maxPrefixLen)]
	hash := maphash.String(valueSeed, prefix)
	if s.lengths[hash] == 0 && len(s.lengths) == maxValues {
		s.overflowed = true
		return
	}
	s.lengths[hash] = max(s.lengths[hash], len(value))
	s.prefixLengths[leadingBytes(prefix)] |= 1 << (len(prefix) - 1)
}

func leadingBytes(text string) (start [minValueLen]byte) {
	copy(start[:], text)
	return start
}

// mark hides each value that begins in the part of text that hidden covers.
func (s *valueSet) mark(text string, hidden secretMask) {
	if s.overflowed {
		hidden.hide(0, len(hidden))
		return
	}
	hiddenUntil := 0
	for i := 0; i < len(hidden) && i+minValueLen <= len(text); i++ {
		end := i + s.longestAt(text[i:])
		hidden.hide(max(i, hiddenUntil), end)
		hiddenUntil = max(hiddenUntil, end)
	}
}

// longestAt returns the length of the longest value that text begins with, or 0.
func (s *valueSet) longestAt(text string) int {
	candidates := s.prefixLengths[leadingBytes(text)]
	for candidates != 0 {
		size := bits.Len64(candidates)
		candidates &^= 1 << (size - 1)
		if size > len(text) {
			continue
		}
		length := s.lengths[maphash.String(valueSeed, text[:size])]
		if length > 0 {
			return length
		}
	}
	return 0
}
