package admission

import (
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// maxProxyAuthSize leaves room for a token in place of a password.
const maxProxyAuthSize = 16 << 10

// ReadProxyAuth returns the USER:PASSWORD in network.proxy_auth_file, or "" if a sandbox with these settings needs none.
// An error never has any of the file's content.
func ReadProxyAuth(mode policy.EgressMode, settings *policy.Network) (string, error) {
	path := settings.ProxyAuthFile
	if path == "" || mode == policy.EgressNone {
		return "", nil
	}
	data, _, err := readFile(path, maxProxyAuthSize)
	if err != nil {
		return "", fmt.Errorf("network.proxy_auth_file cannot be read (%w); create it, or name another", err)
	}
	credentials, err := parseProxyAuth(string(data))
	if err != nil {
		return "", fmt.Errorf("network.proxy_auth_file %s %w; write USER:PASSWORD in it, on one line", path, err)
	}
	return credentials, nil
}

// parseProxyAuth drops the byte order mark and the line ends that an editor may add. Spaces can be part of a password.
// The error completes a sentence that starts with the file.
func parseProxyAuth(text string) (string, error) {
	line := strings.Trim(strings.TrimPrefix(text, "\ufeff"), "\r\n")
	user, _, hasColon := strings.Cut(line, ":")
	switch {
	case len(text) > maxProxyAuthSize:
		return "", fmt.Errorf("is larger than %d KiB", maxProxyAuthSize>>10)
	case line == "":
		return "", errors.New("is empty")
	case strings.Contains(line, "\n"):
		return "", errors.New("has more than one line")
	case strings.ContainsFunc(line, unicode.IsControl):
		return "", errors.New("has a control character, or is not UTF-8")
	case !hasColon:
		return "", errors.New("has no colon")
	case user == "":
		return "", errors.New("has no user")
	default:
		return line, nil
	}
}
