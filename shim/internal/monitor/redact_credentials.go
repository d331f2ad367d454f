package monitor

import (
	"regexp"
	"slices"
	"strings"
	"sync"
)

// detector recognizes one common format of credential in a command line whose words are separated by NUL bytes.
type detector struct {
	// keywords are in lower case. The pattern is neither compiled nor run until a text contains one of them.
	keywords []string
	// pattern captures the credential in the last group that takes part in a match.
	pattern func() *regexp.Regexp
	// isFalsePositive, if it is set, exempts a match that is unlikely to be a credential.
	isFalsePositive func(match, value string) bool
}

// newDetector takes its keywords separated by spaces.
func newDetector(keywords, pattern string, isFalsePositive func(match, value string) bool) detector {
	return detector{
		keywords:        strings.Fields(keywords),
		pattern:         sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) }),
		isFalsePositive: isFalsePositive,
	}
}

const (
	// secretName matches the end of the name of an option, variable, query parameter or JSON key whose value is secret.
	secretName     = `(?:password|passwd|passphrase|secret|token|(?:api|access|secret|private|account)[-_]?key)`
	secretKeywords = "passw passphrase secret token key"
	// quote matches a quotation mark, which may be escaped in a script that is passed as an argument.
	quote = `\\?["']`
	// bareValue matches an unquoted shell word.
	bareValue = `[^\s\x00"'\\;&|]+`
	// quotedOrBare captures a value inside a script.
	quotedOrBare = `(?:"([^\x00"]+)|'([^\x00']+)|\\"([^\x00"\\]+)|(` + bareValue + `))`
	// headerChar matches one character of an HTTP header's value.
	headerChar = `[^\x00\r\n"']`
)

// prefixDetectors recognize a credential by its first bytes, so they search only a little beyond the logged text.
var prefixDetectors = []detector{
	// HTTP headers.
	newDetector("authorization",
		`(?i)authorization(?:`+quote+`)?[:=][ \x00]*(?:`+quote+`)?(?:`+
			`(?:bearer|basic|token|negotiate|ntlm|apikey)[ \x00]+(`+bareValue+`)|`+
			`(?:digest|oauth|aws4-\S+) +([^\x00\r\n']+))`,
		isShellExpansion),
	newDetector("authorization",
		`(?i)authorization(?:`+quote+`)?: *(?:`+quote+`)?(?:[a-z][\w-]{1,15} +)?(`+bareValue+`)`,
		isProse),
	newDetector("bearer", `(?i)\bbearer[ \x00]+([\w.~+/=-]+)`, isProse),
	newDetector("cookie:", `(?i)\bcookie: *([\w.-]+=`+headerChar+`*)`, nil),
	newDetector("cookie:", `(?i)(?:^|\x00)cookie: *([\w.-]+=[^\x00\r\n]*)`, nil),
	newDetector("key auth", `(?i)\bx-[\w-]*(?:key|auth): *(`+bareValue+`)`, isShellExpansion),
	newDetector(secretKeywords, `(?i)(?:\bapikey|-(?:key|token|secret|password)): *(`+bareValue+`)`, isProse),

	// NAME=VALUE at the start of an argument. The value ends at a space, since the argument may be a script for sh -c.
	newDetector(secretKeywords,
		`(?i)(?:^|\x00)(?:-[\w.-]*|(?-i:[A-Z0-9_]*))`+secretName+`=([^\x00 ]+)`,
		isPlainSetting),
	// NAME=VALUE after env, -e and the like. The argument is not a script, so the value includes any spaces.
	newDetector(secretKeywords,
		`(?i)(?:^|\x00)(?:env|-e|--env|--build-arg|-[\w.-]{2,}=)\x00?(?-i:[A-Z0-9_]*)`+secretName+`=([^\x00]+)`,
		isPlainSetting),
	// set NAME VALUE, as in aws configure and npm config.
	newDetector(secretKeywords, `(?i)\bset[ \x00]\S*?`+secretName+`[ \x00]+`+quotedOrBare, isBooleanOption),
	// NAME=VALUE inside a script or a URL, and the signature of a presigned URL.
	newDetector(secretKeywords+" sig",
		`(?i)(?:`+secretName+`|[?&](?:[\w-]+-)?(?:sig|signature))=`+quotedOrBare,
		isPlainSetting),
	// --NAME VALUE.
	newDetector(secretKeywords, `(?i)--(?:\w+-)*`+secretName+`(?:\x00([^\x00]+)| +`+quotedOrBare+`)`, isBooleanOption),
	// "NAME": "VALUE".
	newDetector(secretKeywords,
		`(?i)`+secretName+quote+` *: *`+quote+`((?:[^\x00"'\\]|\\[^"'\x00])+)`,
		isShellExpansion),

	// curl's --user.
	newDetector("curl",
		`\bcurl[ \x00](?:[^;|\n]*?[ \x00])??(?:-[a-zA-Z]*u|--user|--proxy-user)[ \x00=]?["']?[^\s\x00:]*:([^\s\x00"']+)`,
		isShellExpansion),

	// Tokens whose issuers give them a prefix, and private keys in PEM.
	newDetector("ghp_ gho_ ghu_ ghs_ ghr_ github_pat_", `(gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,})`, nil),
	newDetector("sk- k_live_ k_test_", `(?:^|[^A-Za-z0-9])(sk-[\w-]{16,}|[sr]k_(?:live|test)_\w{16,})`, isFileName),
	newDetector("akia asia", `(?:^|[^A-Z0-9])(A[KS]IA[A-Z0-9]{16})(?:[^A-Z0-9]|$)`, nil),
	newDetector("glpat- xox xapp- aiza ya29. pypi-age dckr_pat_ hvs.",
		`((?:glpat-|xox[abeprs]-|xapp-\d-|AIza|ya29\.|pypi-AgE|dckr_pat_|hvs\.)[\w-]{16,}(?:\.[\w-]{8,})*)`, isFileName),
	newDetector("npm_ hf_", `((?:npm|hf)_[A-Za-z0-9]{30,})`, nil),
	newDetector("private", `(?s)-----BEGIN[ \x00A-Z]*PRIVATE[ \x00]KEY[ A-Z]*-----(.+?)(?:-----END|$)`, nil),
}

// unboundedDetectors must see what follows a part of any length, so they search all maxSearched bytes. They find a
// password or token in a URL's userinfo, and a JSON Web Token.
var unboundedDetectors = []detector{
	newDetector("://", `://(?:[^\s\x00/:@]*:([^\s\x00/]+)|([\w.~%-]{20,}))@`, isShellExpansion),
	newDetector("://", `://([\w.~%-]{20,}):[^\s\x00/@]*@`, isShellExpansion),
	newDetector("eyj", `(eyJ[\w-]{8,}\.[\w.-]{8,})`, nil),
}

// markCredentials marks every credential in text that has a well-known format.
func markCredentials(text string, hidden secretMask) {
	const lookahead = 128
	runDetectors(prefixDetectors, text[:min(len(text), len(hidden)+lookahead)], hidden)
	runDetectors(unboundedDetectors, text, hidden)
}

func runDetectors(detectors []detector, text string, hidden secretMask) {
	lower := strings.ToLower(text)
	inText := func(keyword string) bool { return strings.Contains(lower, keyword) }
	for _, d := range detectors {
		if !slices.ContainsFunc(d.keywords, inText) {
			continue
		}
		for _, match := range d.pattern().FindAllStringSubmatchIndex(text, -1) {
			start, end := lastGroup(match)
			if d.isFalsePositive == nil || !d.isFalsePositive(text[match[0]:end], text[start:end]) {
				hidden.hide(start, end)
			}
		}
	}
}

// lastGroup returns the bounds of the last capture group that took part in a match.
func lastGroup(match []int) (start, end int) {
	i := len(match) - 2
	for match[i] < 0 {
		i -= 2
	}
	return match[i], match[i+1]
}

// isShellExpansion reports whether a value is $NAME, ${NAME} or $(COMMAND), which a shell has yet to expand.
func isShellExpansion(_, value string) bool {
	name, found := strings.CutPrefix(value, "$")
	return found && (strings.HasPrefix(name, "(") || strings.Trim(name, "{}_ABCDEFGHIJKLMNOPQRSTUVWXYZ") == "")
}

// isProse reports whether a value could be a word in a sentence, such as a commit message.
func isProse(match, value string) bool {
	const shortestSecret, longestWord = 6, 16
	word := strings.TrimRight(strings.ToLower(value[:1])+value[1:], ".,")
	onlyLetters := strings.Trim(word, "abcdefghijklmnopqrstuvwxyz") == ""
	return len(value) < shortestSecret || (onlyLetters && len(value) <= longestWord) || isShellExpansion(match, value)
}

// isFileName reports whether a value consists of short lower-case words, as a file name does and a random token does not.
func isFileName(_, value string) bool {
	const longestWord = 11
	words := strings.FieldsFunc(value, func(r rune) bool { return r == '-' || r == '_' || r == '.' })
	hasLongWord := slices.ContainsFunc(words, func(word string) bool { return len(word) > longestWord })
	return value == strings.ToLower(value) && !hasLongWord
}

// isPlainSetting reports whether a value is a boolean, or the id=... reference that docker build --secret takes.
func isPlainSetting(match, value string) bool {
	isBoolean := slices.Contains([]string{"true", "false", "yes", "no", "0", "1"}, value)
	return isBoolean || strings.HasPrefix(value, "id=") || isShellExpansion(match, value)
}

// isBooleanOption reports whether an option takes no value, so that the word after it is unrelated.
func isBooleanOption(match, value string) bool {
	prefixes := []string{"--no-", "--ask-", "--with-", "--show-", "--prompt-", "--skip-"}
	hasBooleanName := slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(match, prefix) })
	nextIsOption := strings.HasPrefix(value, "--") || (len(value) == 2 && value[0] == '-')
	return hasBooleanName || nextIsOption || isPlainSetting(match, value)
}
