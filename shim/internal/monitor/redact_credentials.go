package monitor

import (
	"regexp"
	"slices"
	"strings"
	"sync"
)

// shape is a common form of credential. It is matched against words that are separated by NUL.
type shape struct {
	// hints are in lower case. The pattern is neither compiled nor run until a text has one of them.
	hints []string
	// The last group that takes part in a match of the pattern is the credential.
	pattern func() *regexp.Regexp
	// isOrdinary, if it is set, spares a match that is most likely no credential.
	isOrdinary func(match, value string) bool
}

func newShape(hints, pattern string, isOrdinary func(match, value string) bool) shape {
	return shape{strings.Fields(hints), sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) }), isOrdinary}
}

const (
	// secretName is how the name of an option, a variable, a query parameter or a JSON key ends if its value is secret.
	secretName  = `(?:password|passwd|passphrase|secret|token|(?:api|access|secret|private|account)[-_]?key)`
	secretHints = "passw passphrase secret token key"
	// quote may be escaped, as it is in a script that is an argument.
	quote = `\\?["']`
	// bareValue ends where a shell's word does.
	bareValue = `[^\s\x00"'\\;&|]+`
	// quotedOrBare is a value inside a script.
	quotedOrBare = `(?:"([^\x00"]+)|'([^\x00']+)|\\"([^\x00"\\]+)|(` + bareValue + `))`
	// inLine is a character of a header's value.
	inLine = `[^\x00\r\n"']`
)

// shapes can be told from a credential's first bytes, so they are searched for only just past what is shown.
var shapes = []shape{
	// HTTP headers.
	newShape("authorization", `(?i)authorization(?:`+quote+`)?[:=][ \x00]*(?:`+quote+`)?(?:`+
		`(?:bearer|basic|token|negotiate|ntlm|apikey)[ \x00]+(`+bareValue+`)|(?:digest|oauth|aws4-\S+) +([^\x00\r\n']+))`, isVariable),
	newShape("authorization", `(?i)authorization(?:`+quote+`)?: *(?:`+quote+`)?(?:[a-z][\w-]{1,15} +)?(`+bareValue+`)`, isWord),
	newShape("bearer", `(?i)\bbearer[ \x00]+([\w.~+/=-]+)`, isWord),
	newShape("cookie:", `(?i)\bcookie: *([\w.-]+=`+inLine+`*)`, nil),
	newShape("cookie:", `(?i)(?:^|\x00)cookie: *([\w.-]+=[^\x00\r\n]*)`, nil),
	newShape("key auth", `(?i)\bx-[\w-]*(?:key|auth): *(`+bareValue+`)`, isVariable),
	newShape(secretHints, `(?i)(?:\bapikey|-(?:key|token|secret|password)): *(`+bareValue+`)`, isWord),

	// NAME=VALUE as a whole argument, then inside a script or a URL; --NAME VALUE; and "NAME": "VALUE".
	newShape(secretHints, `(?i)(?:^|\x00)(?:-[\w.-]*|(?-i:[A-Z0-9_]*))`+secretName+`=([^\x00 ]+)`, isSetting),
	// After these, such an argument is a setting whole, where after sh -c it is the start of a script.
	newShape(secretHints, `(?i)(?:^|\x00)(?:env|-e|--env|--build-arg|-[\w.-]{2,}=)\x00?(?-i:[A-Z0-9_]*)`+secretName+`=([^\x00]+)`, isSetting),
	newShape(secretHints, `(?i)\bset[ \x00]\S*?`+secretName+`[ \x00]+`+quotedOrBare, isSwitch),
	newShape(secretHints+" sig", `(?i)(?:`+secretName+`|[?&](?:[\w-]+-)?(?:sig|signature))=`+quotedOrBare, isSetting),
	newShape(secretHints, `(?i)--(?:\w+-)*`+secretName+`(?:\x00([^\x00]+)| +`+quotedOrBare+`)`, isSwitch),
	newShape(secretHints, `(?i)`+secretName+quote+` *: *`+quote+`((?:[^\x00"'\\]|\\[^"'\x00])+)`, isVariable),

	// curl's --user.
	newShape("curl", `\bcurl[ \x00](?:[^;|\n]*?[ \x00])??(?:-[a-zA-Z]*u|--user|--proxy-user)[ \x00=]?["']?[^\s\x00:]*:([^\s\x00"']+)`, isVariable),

	// Tokens whose issuers give them a prefix, and private keys in PEM.
	newShape("ghp_ gho_ ghu_ ghs_ ghr_ github_pat_", `(gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,})`, nil),
	newShape("sk- k_live_ k_test_", `(?:^|[^A-Za-z0-9])(sk-[\w-]{16,}|[sr]k_(?:live|test)_\w{16,})`, isName),
	newShape("akia asia", `(?:^|[^A-Z0-9])(A[KS]IA[A-Z0-9]{16})(?:[^A-Z0-9]|$)`, nil),
	newShape("glpat- xox xapp- aiza ya29. pypi-age dckr_pat_ hvs.",
		`((?:glpat-|xox[abeprs]-|xapp-\d-|AIza|ya29\.|pypi-AgE|dckr_pat_|hvs\.)[\w-]{16,}(?:\.[\w-]{8,})*)`, isName),
	newShape("npm_ hf_", `((?:npm|hf)_[A-Za-z0-9]{30,})`, nil),
	newShape("private", `(?s)-----BEGIN[ \x00A-Z]*PRIVATE[ \x00]KEY[ A-Z]*-----(.+?)(?:-----END|$)`, nil),
}

// longShapes are told by what follows a part of any length: a URL's password or token, and a JSON Web Token.
var longShapes = []shape{
	newShape("://", `://(?:[^\s\x00/:@]*:([^\s\x00/]+)|([\w.~%-]{20,}))@`, isVariable),
	newShape("://", `://([\w.~%-]{20,}):[^\s\x00/@]*@`, isVariable),
	newShape("eyj", `(eyJ[\w-]{8,}\.[\w.-]{8,})`, nil),
}

func markShapes(text string, hidden marks) {
	const firstBytes = 128
	markEach(shapes, text[:min(len(text), len(hidden)+firstBytes)], hidden)
	markEach(longShapes, text, hidden)
}

func markEach(list []shape, text string, hidden marks) {
	lower := strings.ToLower(text)
	for _, s := range list {
		if !slices.ContainsFunc(s.hints, func(hint string) bool { return strings.Contains(lower, hint) }) {
			continue
		}
		for _, match := range s.pattern().FindAllStringSubmatchIndex(text, -1) {
			group := len(match) - 2
			for match[group] < 0 {
				group -= 2
			}
			start, end := match[group], match[group+1]
			if s.isOrdinary == nil || !s.isOrdinary(text[match[0]:end], text[start:end]) {
				hidden.hide(start, end)
			}
		}
	}
}

// isVariable reports whether a value is $NAME, ${NAME} or $(COMMAND), which a shell has yet to expand.
func isVariable(_, value string) bool {
	name, found := strings.CutPrefix(value, "$")
	return found && (strings.HasPrefix(name, "(") || strings.Trim(name, "{}_ABCDEFGHIJKLMNOPQRSTUVWXYZ") == "")
}

// isWord reports whether a value could be a word of a sentence, such as a commit's message.
func isWord(match, value string) bool {
	const shortest, longest = 6, 16
	letters := strings.TrimRight(strings.ToLower(value[:1])+value[1:], ".,")
	onlyLetters := strings.Trim(letters, "abcdefghijklmnopqrstuvwxyz") == ""
	return len(value) < shortest || onlyLetters && len(value) <= longest || isVariable(match, value)
}

// isName reports whether a value is made of short words in lower case, as a file's name is and a random token is not.
func isName(_, value string) bool {
	const longestWord = 11
	words := strings.FieldsFunc(value, func(r rune) bool { return r == '-' || r == '_' || r == '.' })
	return value == strings.ToLower(value) && !slices.ContainsFunc(words, func(word string) bool { return len(word) > longestWord })
}

// isSetting reports whether a value turns something on or off, or is that of docker build --secret.
func isSetting(match, value string) bool {
	return slices.Contains([]string{"true", "false", "yes", "no", "0", "1"}, value) || strings.HasPrefix(value, "id=") || isVariable(match, value)
}

// isSwitch reports whether an option takes no value, so that what follows it is something else.
func isSwitch(match, value string) bool {
	prefixes := []string{"--no-", "--ask-", "--with-", "--show-", "--prompt-", "--skip-"}
	named := slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(match, prefix) })
	return named || strings.HasPrefix(value, "--") || len(value) == 2 && value[0] == '-' || isSetting(match, value)
}
