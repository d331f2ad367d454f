package reader

import (
	"bytes"
	"context"
	_ "crypto/sha256" // Package digest supports only the algorithms that are linked.
	_ "crypto/sha512"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// maxDocumentSize bounds an index, a manifest and a config. It is the size of manifest that every registry must accept.
const maxDocumentSize = 4 << 20

var errDamaged = errors.New("its content does not match its digest and size")

// copyBlob writes a blob to output, and verifies it. If it fails, what it has written must not be used.
func copyBlob(ctx context.Context, s store, blob ocispec.Descriptor, maxSize int64, output io.Writer) error {
	if err := blob.Digest.Validate(); err != nil {
		return fmt.Errorf("the blob %s: %w", blob.Digest, err)
	}
	if blob.Size < 0 || blob.Size > maxSize {
		return fmt.Errorf("the blob %s has %d bytes, and the limit is %d", blob.Digest, blob.Size, maxSize)
	}

	verifier := blob.Digest.Verifier()
	output = io.MultiWriter(output, verifier)
	remaining := blob.Size
	err := s.readBlob(ctx, blob.Digest, func(chunk []byte) error {
		remaining -= int64(len(chunk))
		if remaining < 0 {
			return errDamaged
		}
		_, err := output.Write(chunk)
		return err
	})
	if err == nil && (remaining != 0 || !verifier.Verified()) {
		err = errDamaged
	}
	if err != nil {
		return fmt.Errorf("read the blob %s: %w", blob.Digest, err)
	}
	return nil
}

func readDocument(ctx context.Context, s store, blob ocispec.Descriptor) ([]byte, error) {
	var document bytes.Buffer
	if err := copyBlob(ctx, s, blob, maxDocumentSize, &document); err != nil {
		return nil, err
	}
	return document.Bytes(), nil
}

func readJSON[Document any](ctx context.Context, s store, blob ocispec.Descriptor) (*Document, error) {
	data, err := readDocument(ctx, s, blob)
	if err != nil {
		return nil, err
	}
	document := new(Document)
	if err := json.Unmarshal(data, document); err != nil {
		return nil, fmt.Errorf("decode the blob %s: %w", blob.Digest, err)
	}
	return document, nil
}
