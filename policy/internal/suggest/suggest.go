// Package suggest finds the word that someone probably meant to type.
package suggest

import (
	"strings"

	"github.com/agnivade/levenshtein"
)

// maxWord bounds the quadratic cost of comparing a hostile word.
const maxWord = 128

// Nearest returns the known word closest to word, and whether it is close
// enough to be taken for a typing mistake.
func Nearest(word string, known []string) (nearest string, typo bool) {
	word = strings.ToLower(word[:min(len(word), maxWord)])
	best := 0
	for i, k := range known {
		distance := levenshtein.ComputeDistance(word, strings.ToLower(k[:min(len(k), maxWord)]))
		if i == 0 || distance < best {
			nearest = k
			best = distance
		}
	}
	return nearest, len(known) > 0 && best <= max(2, len(nearest)/3)
}

// Fix tells the writer of an unknown word what to write instead.
func Fix(word string, known []string) string {
	const maxListed = 12
	nearest, typo := Nearest(word, known)
	if typo || len(known) > maxListed {
		return "did you mean " + nearest + "?"
	}
	return "use one of " + strings.Join(known, ", ")
}

// IsTypo reports whether word is within two edits of known.
func IsTypo(word, known string) bool {
	return len(word) <= maxWord && levenshtein.ComputeDistance(word, known) <= 2
}
