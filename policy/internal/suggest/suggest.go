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
		if d := levenshtein.ComputeDistance(word, strings.ToLower(k[:min(len(k), maxWord)])); i == 0 || d < best {
			nearest, best = k, d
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

// Slip reports whether word is known with no more than two keystrokes wrong.
func Slip(word, known string) bool {
	return len(word) <= maxWord && levenshtein.ComputeDistance(word, known) <= 2
}
