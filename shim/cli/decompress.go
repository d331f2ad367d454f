package cli

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// The magic numbers of the compression formats that logrotate is commonly set up with.
const (
	gzipMagic  = "\x1f\x8b"
	zstdMagic  = "\x28\xb5\x2f\xfd"
	xzMagic    = "\xfd7zXZ\x00"
	bzip2Magic = "BZh"
)

// decompress returns the contents of a compressed log file, or nil if the file is not compressed. It detects the
// format by its magic number, because logrotate's compressext directive can give the file any extension.
func decompress(file *bufio.Reader) (io.ReadCloser, error) {
	// The error can be ignored: a shorter file is not compressed, and a read error recurs on the next read.
	start, _ := file.Peek(len(xzMagic))

	switch {
	case bytes.HasPrefix(start, []byte(gzipMagic)):
		text, err := gzip.NewReader(file)
		if err != nil {
			return nil, err
		}
		return text, nil
	case bytes.HasPrefix(start, []byte(zstdMagic)):
		text, err := zstd.NewReader(file, zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return text.IOReadCloser(), nil
	case bytes.HasPrefix(start, []byte(xzMagic)):
		text, err := xz.NewReader(file)
		if err != nil {
			return nil, err
		}
		return io.NopCloser(text), nil
	case bytes.HasPrefix(start, []byte(bzip2Magic)):
		return io.NopCloser(bzip2.NewReader(file)), nil
	}
	return nil, nil
}
