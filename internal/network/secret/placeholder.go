package secret

import (
	"crypto/rand"
	"math/big"
	"regexp"
	"strings"
)

// minRandomLength keeps a placeholder from being guessed, or from occurring in a request by chance.
const minRandomLength = 16

// NewPlaceholder returns a random text that passes for a value in an SDK's checks. It has the value's vendor prefix, and its
// length unless that is short. It is hexadecimal if the value is, and has the separators of a UUID or a JWT.
func NewPlaceholder(value string) string {
	prefix := vendorPrefix(value)
	rest := value[len(prefix):]

	alphabet := "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"
	separators := "."
	if strings.Trim(rest, "0123456789abcdef-") == "" {
		alphabet = "0123456789abcdef"
		separators = "-"
	}

	placeholder := []byte(prefix)
	for i, random := 0, 0; i < len(rest) || random < minRandomLength; i++ {
		if i < len(rest) && strings.IndexByte(separators, rest[i]) >= 0 {
			placeholder = append(placeholder, rest[i])
			continue
		}
		index, _ := rand.Int(rand.Reader, big.NewInt(int64(len(alphabet)))) // crypto/rand's reader never fails.
		placeholder = append(placeholder, alphabet[index.Int64()])
		random++
	}
	return string(placeholder)
}

// vendorPrefix returns the start of a value that says only what kind of key it is.
func vendorPrefix(value string) string {
	// The expressions are compiled here, since most sandboxes have no secret.
	known := regexp.MustCompile(`^(` +
		`sk-(ant-([a-z]{3,5}\d\d-)?|proj-|svcacct-|admin-|or-v1-)?|` + // Anthropic, OpenAI, OpenRouter
		`gh[pousr]_|github_pat_|gl[a-z]{2,4}-|` + // GitHub, GitLab
		`[spr]k_(live|test)_|xox[a-z]-|xapp-|hf_|npm_|pypi-|` + // Stripe, Slack, Hugging Face, npm, PyPI
		`AIza|ya29\.|eyJ)`) // Google, a JWT
	if prefix := known.FindString(value); len(prefix) < len(value) && prefix != "" {
		return prefix
	}

	// A value that is too short to be a generated key may be a password, whose first word is not public.
	prefix := regexp.MustCompile(`^[a-z]{2,6}[-_]`).FindString(value)
	if len(value)-len(prefix) < 2*minRandomLength {
		return ""
	}
	return prefix
}
