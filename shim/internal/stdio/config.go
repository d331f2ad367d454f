package stdio

import (
	"net/url"
	"strings"
)

// Config is a process's stdio as containerd gives it.
type Config struct {
	// Each stream is the path of a FIFO, a fifo://, file://, binary:// or binary-v2:// URI, or empty for none.
	Stdin, Stdout, Stderr string
	Terminal              bool
	// Namespace and ID are passed to a logging binary.
	Namespace, ID string
	// UID and GID own the pipes, so that the process can reopen /dev/stdout.
	UID, GID int
}

// Streams returns stdin, stdout and stderr, in that order.
func (c Config) Streams() []string {
	return []string{c.Stdin, c.Stdout, c.Stderr}
}

// ResolvePaths returns c with the path of each FIFO and each log file replaced by resolve's result.
func (c Config) ResolvePaths(resolve func(path string) string) Config {
	c.Stdin = resolveStream(c.Stdin, resolve)
	c.Stdout = resolveStream(c.Stdout, resolve)
	c.Stderr = resolveStream(c.Stderr, resolve)
	return c
}

func resolveStream(stream string, resolve func(path string) string) string {
	if path := fifoPath(stream); strings.HasPrefix(path, "/") {
		return resolve(path)
	}
	if path, isFile := logFilePath(stream); isFile {
		return (&url.URL{Scheme: "file", Path: resolve(path)}).String()
	}
	return stream
}

func fifoPath(stream string) string {
	return strings.TrimPrefix(stream, "fifo://")
}

func logFilePath(stream string) (path string, isFile bool) {
	uri, err := url.Parse(stream)
	if err != nil || uri.Scheme != "file" {
		return "", false
	}
	return uri.Path, true
}

// loggerURI returns nil unless the stream names a logging binary.
func loggerURI(stream string) *url.URL {
	uri, err := url.Parse(stream)
	if err != nil || !strings.HasPrefix(uri.Scheme, "binary") {
		return nil
	}
	return uri
}
