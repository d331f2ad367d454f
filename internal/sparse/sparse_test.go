package sparse

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

const (
	mib        = 1 << 20
	extentSize = 64 << 10
)

// newFile returns a file of the given size that has extentSize bytes of data at each offset, and holes elsewhere.
func newFile(t *testing.T, size int64, offsets ...int64) *os.File {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = file.Close() })

	if err := file.Truncate(size); err != nil {
		t.Fatal(err)
	}
	if _, err := file.Seek(0, unix.SEEK_DATA); !errors.Is(err, unix.ENXIO) {
		t.Skip("the temporary directory's file system does not report holes")
	}
	for i, offset := range offsets {
		if _, err := file.WriteAt(bytes.Repeat([]byte{byte(i + 1)}, extentSize), offset); err != nil {
			t.Fatal(err)
		}
	}
	return file
}

func contents(t *testing.T, file *os.File) []byte {
	t.Helper()
	data, err := os.ReadFile(file.Name())
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestCopyKeepsContentsAndHoles(t *testing.T) {
	for _, test := range []struct {
		name    string
		size    int64
		offsets []int64
	}{
		{"empty", 0, nil},
		{"only a hole", mib, nil},
		{"only data", extentSize, []int64{0}},
		{"ends in a hole", 4 * mib, []int64{0, 2 * mib}},
		{"ends in data", 2*mib + extentSize, []int64{mib, 2 * mib}},
	} {
		t.Run(test.name, func(t *testing.T) {
			src := newFile(t, test.size, test.offsets...)
			dst := newFile(t, 0)
			want := int64(len(test.offsets)) * extentSize

			copied, err := CopyBuffer(dst, src, want, make([]byte, 1000))
			if err != nil || copied != want {
				t.Fatalf("copied %d bytes, %v; want %d", copied, err, want)
			}
			if !bytes.Equal(contents(t, dst), contents(t, src)) {
				t.Error("the copy differs")
			}
		})
	}
}

func TestCopyStopsBeforeTheLimit(t *testing.T) {
	src := newFile(t, 4*mib, 0, 2*mib)
	copied, err := Copy(newFile(t, 0), src, 2*extentSize-1)
	if !errors.Is(err, ErrTooLarge) || copied != extentSize {
		t.Errorf("copied %d bytes, %v; want %d, %v", copied, err, extentSize, ErrTooLarge)
	}
}
