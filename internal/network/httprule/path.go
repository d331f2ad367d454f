package httprule

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

const (
	// MaxPathLength is the most that common servers accept.
	MaxPathLength = 8 << 10
	// maxSegments bounds the work of matching one pattern.
	maxSegments = 128
)

var (
	// percentEscape includes IIS's %uXXXX.
	percentEscape = regexp.MustCompile(`%[uU]?[[:xdigit:]]{2}`)
	// scopedPackage is how npm asks for @scope/name.
	scopedPackage = regexp.MustCompile(`^(@|%40)[\w.~-]+%2[fF][\w.~-]+$`)
)

// checkPath refuses a path that servers disagree about too much for it to be judged. Ordinary clients send none of these.
// An error completes a sentence that starts with the path.
func checkPath(path string) error {
	decoded, err := url.PathUnescape(path)
	switch {
	case len(path) > MaxPathLength:
		return fmt.Errorf("is longer than %d KiB", MaxPathLength>>10)
	case !strings.HasPrefix(path, "/"):
		return errors.New("does not start with a slash")
	case err != nil:
		return errors.New("has a % that starts no escape")
	case !utf8.ValidString(decoded):
		return errors.New("is not UTF-8")
	case strings.Count(decoded, "/") > maxSegments:
		return fmt.Errorf("has more than %d segments", maxSegments)
	case strings.ContainsAny(path, "#? "):
		return errors.New("has a #, a ? or a space that is not encoded")
	}

	// Some servers normalize Unicode, which turns the full-width forms of these characters into the usual ones.
	normalized := norm.NFKC.String(decoded)
	switch {
	case strings.ContainsFunc(normalized, unicode.IsControl):
		return errors.New("has a control character")
	case strings.Contains(normalized, `\`):
		return errors.New("has a backslash")
	case percentEscape.MatchString(normalized):
		return errors.New("is percent-encoded twice")
	case countDelimiters(normalized) != countDelimiters(decoded):
		return errors.New("has a character that Unicode normalization turns into a delimiter")
	}

	for segment := range strings.SplitSeq(strings.TrimSuffix(normalized, "/"), "/") {
		if isDots(cutAtAny(segment, ";?#")) {
			return errors.New("has a segment of dots")
		}
	}
	if strings.Contains(normalized, "//") {
		return errors.New("has an empty segment")
	}
	return nil
}

func countDelimiters(path string) int {
	return strings.Count(path, "/") + strings.Count(path, ";") + strings.Count(path, "?") + strings.Count(path, "#")
}

// isDots includes the forms that Windows takes for . and .., such as ".. ".
func isDots(segment string) bool {
	return segment != "" && strings.Trim(segment, ". ") == ""
}

func cutAtAny(text, delimiters string) string {
	if i := strings.IndexAny(text, delimiters); i >= 0 {
		return text[:i]
	}
	return text
}

// reading is one way in which a server may understand a path.
type reading struct {
	// segments are decoded. A final slash makes none.
	segments []string
	// splitsEncodedSlash is whether %2F was taken for a separator. A pattern is read in the same way.
	splitsEncodedSlash bool
	// folded has the segments in the form in which a deny entry compares them.
	folded []string
	// whole is set for the reading of npm's @scope%2Fname as two segments. It has the reading as one, which may be matched
	// instead, since a registry gives both the same meaning.
	whole []string
}

// readingsOf returns the readings of a path that checkPath has passed. The first is the plainest.
func readingsOf(path string) []reading {
	whole := splitPath(path, false)
	readings := []reading{{segments: splitPath(path, true), splitsEncodedSlash: true}}
	switch {
	case slices.Equal(whole, readings[0].segments):
	case hasOnlyScopedPackages(path):
		readings[0].whole = whole
	default:
		readings = append(readings, reading{segments: whole})
	}

	// A server behind a proxy that decodes the path sees it end at a %3F or a %23. Servlet containers drop ;parameters.
	for _, change := range []func([]string) []string{withoutQuery, withoutParameters} {
		for _, original := range readings {
			if segments := change(original.segments); !slices.Equal(segments, original.segments) {
				readings = append(readings, reading{segments: segments, splitsEncodedSlash: original.splitsEncodedSlash})
			}
		}
	}
	for i := range readings {
		readings[i].folded = fold(readings[i].segments)
	}
	return readings
}

func hasOnlyScopedPackages(path string) bool {
	return !slices.ContainsFunc(strings.Split(path, "/"), func(segment string) bool {
		return strings.Contains(strings.ToLower(segment), "%2f") && !scopedPackage.MatchString(segment)
	})
}

// splitPath returns the decoded segments of a path or a pattern, without empty ones.
func splitPath(path string, splitsEncodedSlash bool) []string {
	var segments []string
	for segment := range strings.SplitSeq(path, "/") {
		decoded, _ := url.PathUnescape(segment) // checkPath and the policy's parser have checked the escapes.
		if splitsEncodedSlash {
			segments = append(segments, strings.Split(decoded, "/")...)
		} else {
			segments = append(segments, decoded)
		}
	}
	return withoutEmpty(segments)
}

func withoutEmpty(segments []string) []string {
	return slices.DeleteFunc(segments, func(segment string) bool { return segment == "" })
}

func withoutQuery(segments []string) []string {
	for i, segment := range segments {
		if start := cutAtAny(segment, "?#"); start != segment {
			return withoutEmpty(append(slices.Clone(segments[:i]), start))
		}
	}
	return segments
}

func withoutParameters(segments []string) []string {
	stripped := make([]string, len(segments))
	for i, segment := range segments {
		stripped[i] = cutAtAny(segment, ";")
	}
	return withoutEmpty(stripped)
}

// fold drops the differences that some servers ignore: case, the Unicode form, and the dots and spaces that end a name on
// Windows.
func fold(segments []string) []string {
	folded := make([]string, len(segments))
	for i, segment := range segments {
		// Upper case comes first, since letters such as the dotless i have an ASCII form only there.
		segment = strings.ToLower(strings.ToUpper(norm.NFKC.String(segment)))
		folded[i] = strings.TrimLeft(strings.TrimRight(segment, ". "), " ")
	}
	return folded
}

// matches reports whether an allow entry's pattern covers the path.
func (r reading) matches(pattern string) bool {
	return matchSegments(splitPath(pattern, r.splitsEncodedSlash), r.segments) ||
		(r.whole != nil && matchSegments(splitPath(pattern, false), r.whole))
}

// resembles reports whether a deny entry's pattern covers the path, or another spelling of it. Git hosts serve a repository
// both with and without .git after its name.
func (r reading) resembles(pattern string) bool {
	if r.matches(pattern) {
		return true
	}
	wanted := fold(splitPath(pattern, r.splitsEncodedSlash))
	return matchSequence(len(wanted), len(r.folded),
		func(p int) bool { return wanted[p] == "**" },
		func(p, t int) bool {
			name := strings.TrimSuffix(r.folded[t], ".git")
			repository, isRepository := strings.CutSuffix(wanted[p], ".git")
			return matchText(wanted[p], r.folded[t]) || matchText(wanted[p], name) || (isRepository && repository == name)
		})
}
