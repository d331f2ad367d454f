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

// decompress returns the text of a rotated log, or nil if it is not compressed. It goes by the file's magic number,
// since logrotate's compressext can give it any name.
func decompress(file *bufio.Reader) (io.ReadCloser, error) {
	start, _ := file.Peek(6) // a shorter file is not compressed, and an error comes again with the next read
	switch {
	case bytes.HasPrefix(start, []byte("\x1f\x8b")):
		text, err := gzip.NewReader(file)
		if err != nil {
			return nil, err
		}
		return text, nil
	case bytes.HasPrefix(start, []byte("\x28\xb5\x2f\xfd")):
		text, err := zstd.NewReader(file, zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return text.IOReadCloser(), nil
	case bytes.HasPrefix(start, []byte("\xfd7zXZ\x00")):
		text, err := xz.NewReader(file)
		if err != nil {
			return nil, err
		}
		return io.NopCloser(text), nil
	case bytes.HasPrefix(start, []byte("BZh")):
		return io.NopCloser(bzip2.NewReader(file)), nil
	}
	return nil, nil
}
