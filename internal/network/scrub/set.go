// Package scrub finds known texts in a stream, in the encodings that servers echo them in, and masks them.
//
// The workload can choose much of what is scanned, by having a server send it back. So neither the time that a scan takes nor
// the bytes that it holds back may show how close a guess was. Both depend only on a form's length, its alphabet and its
// anchor, which is its first few bytes.
package scrub

import (
	"bytes"
	"cmp"
	"crypto/subtle"
	"encoding/base64"
	"iter"
	"net/url"
	"slices"
	"strings"
)

// anchorLength is long enough that a stream seldom has an anchor by chance, and no longer than most vendors' prefixes.
const anchorLength = 4

// minLength is that of the shortest text that is looked for. A shorter one, such as the dummy key "test", is part of ordinary
// data, which masking would corrupt.
const minLength = 6

// minFoldedLength keeps a short password from being found in the name of an ordinary header.
const minFoldedLength = 16

// tokenAlphabet has the bytes of most keys, and of their base64 and percent-encoded forms.
const tokenAlphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=_.~%-"

// Text is something to look for.
type Text struct {
	// Name is what Find reports.
	Name  string
	Value string
	// Mask takes the place of Value if it has the same length. Otherwise asterisks do.
	Mask string
}

// form is one encoding of a Text. text and mask have the same length, so masking never changes a message's framing.
type form struct {
	name       string
	text, mask []byte
}

func (f form) anchor() []byte {
	return f.text[:anchorLength]
}

// Set has the forms of some texts. It does not change, and is safe for concurrent use.
type Set struct {
	// forms has the longest first, so that masking a part of one cannot leave the rest.
	forms    []form
	alphabet [256]bool
}

// NewSet returns the set of the texts, as they are and in base64, percent-encoding, JSON and HTML.
func NewSet(texts ...Text) *Set {
	return new(Set).With(texts...)
}

// With returns a set that has more texts.
func (s *Set) With(texts ...Text) *Set {
	next := &Set{forms: slices.Clone(s.forms), alphabet: s.alphabet}
	next.allow(tokenAlphabet)
	for _, text := range texts {
		if len(text.Value) < minLength {
			continue
		}
		masks := encodings(text.Mask)
		for i, encoded := range encodings(text.Value) {
			next.add(text.Name, encoded, masks[i])
		}
	}
	slices.SortStableFunc(next.forms, func(a, b form) int { return cmp.Compare(len(b.text), len(a.text)) })
	return next
}

func (s *Set) add(name, text, mask string) {
	if slices.ContainsFunc(s.forms, func(f form) bool { return string(f.text) == text }) {
		return
	}
	if len(mask) != len(text) {
		mask = strings.Repeat("*", len(text))
	}
	s.forms = append(s.forms, form{name: name, text: []byte(text), mask: []byte(mask)})
	s.allow(text)
}

func (s *Set) allow(text string) {
	for _, b := range []byte(text) {
		s.alphabet[b] = true
	}
}

// escapers write a text as the usual JSON and HTML encoders do. They differ in what they escape.
var escapers = []*strings.Replacer{
	strings.NewReplacer(`\`, `\\`, `"`, `\"`),
	strings.NewReplacer(`\`, `\\`, `"`, `\"`, `/`, `\/`),
	strings.NewReplacer(`\`, `\\`, `"`, `\"`, `<`, `\u003c`, `>`, `\u003e`, `&`, `\u0026`),
	strings.NewReplacer(`\`, `\\`, `"`, `\"`, `<`, `\u003c`, `>`, `\u003e`, `&`, `\u0026`, `=`, `\u003d`, `'`, `\u0027`),
	strings.NewReplacer(`&`, `&amp;`, `<`, `&lt;`, `>`, `&gt;`, `"`, `&quot;`),
}

// encodings returns the same number of forms for every text.
func encodings(text string) []string {
	forms := []string{text, url.QueryEscape(text), url.PathEscape(text)}
	for _, escaper := range escapers {
		forms = append(forms, escaper.Replace(text))
	}
	for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
		for offset := range 3 {
			forms = append(forms, base64Within(encoding, text, offset))
		}
	}
	return forms
}

// base64Within returns the characters that stand for a text alone, when it starts at an offset in what is encoded. The one
// at each end that also has bits of a neighbour is left out.
func base64Within(encoding *base64.Encoding, text string, offset int) string {
	encoded := encoding.EncodeToString(append(make([]byte, offset), text...))
	start := (8*offset + 5) / 6
	end := 8 * (offset + len(text)) / 6
	return encoded[min(start, end):end]
}

// Mask replaces each form in data, in place.
func (s *Set) Mask(data []byte) {
	for f, found := range s.matches(data) {
		copy(found, f.mask)
	}
}

// MaskString is Mask for a string.
func (s *Set) MaskString(text string) string {
	data := []byte(text)
	s.Mask(data)
	return string(data)
}

// Find adds the name of each text that data has to names, unless it is there already.
func (s *Set) Find(names []string, data []byte) []string {
	for f := range s.matches(data) {
		if !slices.Contains(names, f.name) {
			names = append(names, f.name)
		}
	}
	return names
}

// HasFolded reports whether a text has a form in any mix of upper and lower case, as a header's name can.
func (s *Set) HasFolded(text string) bool {
	data := []byte(strings.ToLower(text))
	return slices.ContainsFunc(s.forms, func(f form) bool {
		if len(f.text) > len(data) || len(f.text) < minFoldedLength {
			return false
		}
		found := false
		form{text: bytes.ToLower(f.text)}.matchesIn(data, func(form, []byte) bool {
			found = true
			return false
		})
		return found
	})
}

// longest returns the length of the longest form.
func (s *Set) longest() int {
	if len(s.forms) == 0 {
		return 0
	}
	return len(s.forms[0].text)
}

// matches yields each form that data has, with the part of data that equals it.
func (s *Set) matches(data []byte) iter.Seq2[form, []byte] {
	return func(yield func(form, []byte) bool) {
		for run := s.nextRun(&data); run != nil; run = s.nextRun(&data) {
			for _, f := range s.forms {
				if !f.matchesIn(run, yield) {
					return
				}
			}
		}
	}
}

// nextRun returns the next stretch of the alphabet's bytes that is long enough to have a form, or nil, and moves data past
// it. It looks at a window from its end, so most bytes of ordinary data are never read.
func (s *Set) nextRun(data *[]byte) []byte {
	if len(s.forms) == 0 {
		return nil
	}
	shortest := len(s.forms[len(s.forms)-1].text)

	for rest := *data; len(rest) >= shortest; {
		if start := s.startOfFinalRun(rest[:shortest]); start > 0 {
			rest = rest[start:]
			continue
		}
		end := shortest
		for end < len(rest) && s.alphabet[rest[end]] {
			end++
		}
		*data = rest[end:]
		return rest[:end]
	}
	return nil
}

// startOfFinalRun returns the index after the last byte that is not in the alphabet.
func (s *Set) startOfFinalRun(data []byte) int {
	start := len(data)
	for start > 0 && s.alphabet[data[start-1]] {
		start--
	}
	return start
}

func (f form) matchesIn(run []byte, yield func(form, []byte) bool) bool {
	for {
		start := bytes.Index(run, f.anchor())
		if start < 0 || len(run)-start < len(f.text) {
			return true
		}
		candidate := run[start : start+len(f.text)]
		if subtle.ConstantTimeCompare(candidate, f.text) == 1 && !yield(f, candidate) {
			return false
		}
		run = run[start+1:]
	}
}
