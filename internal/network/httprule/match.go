package httprule

// matchText reports whether a text matches a pattern in which * stands for any bytes. path.Match is not used, because ?, [
// and the backslash have no special meaning here.
func matchText(pattern, text string) bool {
	return matchSequence(len(pattern), len(text),
		func(p int) bool { return pattern[p] == '*' },
		func(p, t int) bool { return pattern[p] == text[t] })
}

// matchSegments reports whether a path matches a pattern in which a segment ** stands for any number of segments.
func matchSegments(pattern, path []string) bool {
	return matchSequence(len(pattern), len(path),
		func(p int) bool { return pattern[p] == "**" },
		func(p, t int) bool { return matchText(pattern[p], path[t]) })
}

// matchSequence matches elements by their indexes. After a mismatch it lets only the latest wildcard take one more element,
// so its time is at most the product of the two lengths.
func matchSequence(patternLength, textLength int, isWildcard func(p int) bool, matches func(p, t int) bool) bool {
	p, t := 0, 0
	afterWildcard, wildcardEnd := -1, 0
	for t < textLength {
		switch {
		case p < patternLength && isWildcard(p):
			p++
			afterWildcard, wildcardEnd = p, t
		case p < patternLength && matches(p, t):
			p++
			t++
		case afterWildcard >= 0:
			wildcardEnd++
			p, t = afterWildcard, wildcardEnd
		default:
			return false
		}
	}
	for p < patternLength && isWildcard(p) {
		p++
	}
	return p == patternLength
}
