package componenthost

import (
	"encoding/binary"
	"encoding/hex"
	"math"
	"net/url"
	"strings"
	"time"
)

// decodeTarget decodes what redirect.wat has put in a request's path. That is in hex, so that the relay's server takes any
// path. It has 0 for http or 1 for https, the connect timeout, the authority, a slash, and the original path and query.
func decodeTarget(encoded string) (target *url.URL, connectTimeout time.Duration, ok bool) {
	const fixedSize = 1 + 8
	data, err := hex.DecodeString(encoded)
	if err != nil || len(data) < fixedSize {
		return nil, 0, false
	}
	authority, pathAndQuery, hasPath := strings.Cut(string(data[fixedSize:]), "/")
	if !hasPath || authority == "" {
		return nil, 0, false
	}

	target = &url.URL{Scheme: "http", Host: authority}
	if data[0] == 1 {
		target.Scheme = "https"
	}
	path, query, hasQuery := strings.Cut(pathAndQuery, "?")
	target.RawQuery, target.ForceQuery = query, hasQuery
	setPath(target, "/"+strings.TrimPrefix(path, "/"))
	return target, time.Duration(min(binary.LittleEndian.Uint64(data[1:]), math.MaxInt64)), true
}

// setPath makes net/http send a path as it is. A path that has a character such as | would otherwise be encoded afresh, which
// turns %2F into a slash.
func setPath(target *url.URL, path string) {
	target.Path, _ = url.PathUnescape(path)
	target.RawPath = path
	switch {
	case target.EscapedPath() == path:
	case strings.HasPrefix(path, "//"):
		// An opaque path with two slashes is sent as an absolute URL, which every server must accept.
		target.Opaque = "//" + target.Host + path
	default:
		target.Opaque = path
	}
}
