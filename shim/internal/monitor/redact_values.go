package monitor

import (
	"hash/maphash"
	"math/bits"
	"slices"
	"strings"
)

const (
	// minValue is the length of the shortest value that is redacted. A shorter one would be found in every other word.
	minValue = 6
	// maxPrefix is how much of a value is compared. Text that begins so is hidden for the value's whole length.
	maxPrefix = 64
	// maxValues bounds the memory that execs can add to. Past it, all text is redacted, and tooManyValues says why.
	maxValues     = 200_000
	tooManyValues = "all text is redacted, because the container and its execs have set over 200,000 different environment values"
)

// plainVariables hold nothing secret, and their values are part of many paths.
var plainVariables = []string{"PATH", "HOME", "PWD", "TERM", "LANG", "LC_ALL", "HOSTNAME", "USER", "SHELL", "TMPDIR"}

var valueSeed = maphash.MakeSeed()

// valueSet finds environment values in a text, in a time that does not grow with their number.
// It keeps only hashes. If two collide, some text is hidden that need not be.
type valueSet struct {
	// prefixLengths has, for the first bytes of each value, a bit for the length of each prefix that starts so.
	prefixLengths map[[minValue]byte]uint64
	// lengths has, for the hash of a prefix, the length of the longest value that has it.
	lengths    map[uint64]int
	overflowed bool
}

func (s *valueSet) add(env []string) {
	if s.lengths == nil {
		s.prefixLengths, s.lengths = map[[minValue]byte]uint64{}, map[uint64]int{}
	}
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		if !slices.Contains(plainVariables, name) {
			// A value that was read from a file often ends in a newline, which its user strips.
			s.addValue(value)
			s.addValue(strings.TrimSpace(value))
		}
	}
}

func (s *valueSet) addValue(value string) {
	if len(value) < minValue {
		return
	}
	prefix := value[:min(len(value), maxPrefix)]
	hash := maphash.String(valueSeed, prefix)
	if s.lengths[hash] == 0 && len(s.lengths) == maxValues {
		s.overflowed = true
		return
	}
	s.lengths[hash] = max(s.lengths[hash], len(value))
	s.prefixLengths[startOf(prefix)] |= 1 << (len(prefix) - 1)
}

func startOf(text string) (start [minValue]byte) {
	copy(start[:], text)
	return start
}

// mark hides each value that begins in the part of text that hidden covers.
func (s *valueSet) mark(text string, hidden marks) {
	if s.overflowed {
		hidden.hide(0, len(hidden))
		return
	}
	hiddenUntil := 0
	for i := 0; i < len(hidden) && i+minValue <= len(text); i++ {
		end := i + s.longestAt(text[i:])
		hidden.hide(max(i, hiddenUntil), end)
		hiddenUntil = max(hiddenUntil, end)
	}
}

// longestAt returns the length of the longest value that text begins with, or 0.
func (s *valueSet) longestAt(text string) int {
	candidates := s.prefixLengths[startOf(text)]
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
