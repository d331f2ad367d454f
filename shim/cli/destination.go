package cli

import (
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

const httpsPort = 443

// schemePorts has the default port of each URL scheme that a workload's tools commonly use.
var schemePorts = map[string]uint16{
	"http": 80, "https": httpsPort, "ws": 80, "wss": httpsPort,
	"ftp": 21, "git": 9418, "ssh": 22,
	"postgres": 5432, "postgresql": 5432, "mysql": 3306, "redis": 6379,
}

// parseDestination parses an entry as a policy would have it, or a URL, which stands for its host and port.
func parseDestination(text string) (policy.Destination, error) {
	if strings.Contains(text, "://") {
		return parseURL(text)
	}
	destination, err := policy.ParseDestination(text)
	if err != nil {
		if at := strings.LastIndexByte(text, '@'); at >= 0 {
			text = "..." + text[at:] // What comes before may be a password.
		}
		return destination, fmt.Errorf("%q is not a destination; "+
			"write a URL, or a name, *.name, an address or a CIDR with an optional :PORT", text)
	}
	return destination, nil
}

// splitURL returns a URL's scheme in lower case, its host with any port, and its path as it is spelled, which net/url
// would refuse or encode again. It drops the credentials, the query and the fragment.
func splitURL(text string) (scheme, host, path string) {
	scheme, rest, _ := strings.Cut(text, "://")
	// pip and npm put the tool before the transport, as in git+https.
	scheme = strings.ToLower(scheme[strings.LastIndexByte(scheme, '+')+1:])

	if end := strings.IndexAny(rest, "?#"); end >= 0 {
		rest = rest[:end]
	}
	authority, path, _ := strings.Cut(rest, "/")
	return scheme, authority[strings.LastIndexByte(authority, '@')+1:], "/" + path
}

// parseURL leaves the rest of the URL out of its errors, because that may have a password or a token.
func parseURL(text string) (policy.Destination, error) {
	scheme, host, _ := splitURL(text)
	parsed, err := url.Parse(scheme + "://" + host)
	var destination policy.Destination
	if err == nil {
		destination, err = policy.ParseDestination(strings.TrimSuffix(parsed.Host, ":"))
	}
	if err != nil {
		return destination, errors.New("the URL has no valid host; write one like https://example.com:8443/path")
	}
	if destination.Port != 0 {
		return destination, nil
	}

	port, known := schemePorts[scheme]
	if !known {
		return destination, fmt.Errorf("the port of %s URLs is not known; write %s:PORT", parsed.Scheme, parsed.Host)
	}
	destination.Port = port
	return destination, nil
}
