package audit

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func idOf(e *Entry) string {
	if e.Damaged {
		return "damaged"
	}
	return e.ID
}

func readAll(t *testing.T, path string) (ids []string) {
	require.NoError(t, Query{Path: path, Decompress: gunzip}.Read(t.Context(), func(e *Entry) error {
		ids = append(ids, idOf(e))
		return nil
	}))
	return ids
}

func TestManyWritersAndRotationLoseNothing(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "audit.jsonl")
	var want []string
	var writers sync.WaitGroup
	for w := range 32 {
		var ids []string
		for i := range 40 {
			ids = append(ids, fmt.Sprint(w, "-", i))
		}
		want = append(want, ids...)
		writers.Go(func() {
			for i, id := range ids {
				// Each call has its own descriptor, as each shim does. Some records span many pages.
				assert.NoError(t, Append(path, Record{Event: Admit, ID: id, Reason: strings.Repeat("x\n", i*500)}))
				if w == 0 {
					assert.NoError(t, os.Rename(path, path+"."+id))
				}
			}
		})
	}
	writers.Wait()
	assert.ElementsMatch(t, want, readAll(t, path))
	files, _ := filepath.Glob(path + "*")
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		require.False(t, strings.Contains(string(text), "\n\n"), "a write in progress was taken for a torn one")
	}
}

func TestATornLineDoesNotSwallowTheNext(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	require.NoError(t, os.WriteFile(path, []byte(`{"version":1,"eve`), 0o600))
	require.NoError(t, Append(path, Record{Event: Exit, ID: "next"}))
	assert.Equal(t, []string{"damaged", "next"}, readAll(t, path))
}

func TestAFragmentIsBlankedWithoutHarmToItsNeighbours(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	require.NoError(t, Append(path, Record{Event: Exit, ID: "before"}))
	torn, err := open(path)
	require.NoError(t, err)
	defer torn.Close()
	other, err := open(path)
	require.NoError(t, err)
	defer other.Close()
	// The other shim has looked at the end of the file before the fragment came.
	fragment := []byte(`{"version":1,"event":"exec","args":["a`)
	require.NoError(t, writeOnce(torn, fragment))
	require.NoError(t, writeOnce(other, []byte(lineOf("after"))))
	assert.Equal(t, []string{"before", "damaged", "after"}, readAll(t, path))

	require.NoError(t, blank(torn, fragment))
	assert.Equal(t, []string{"before", "after"}, readAll(t, path))
}

func TestWritersThatFillADiskLeaveWholeRecordsAlone(t *testing.T) {
	disk := t.TempDir()
	if err := unix.Mount("tmpfs", disk, "tmpfs", 0, "size=64k"); err != nil {
		t.Skipf("cannot mount a small disk: %v", err)
	}
	defer func() { assert.NoError(t, unix.Unmount(disk, unix.MNT_DETACH)) }()
	path, filler := filepath.Join(disk, "audit.jsonl"), filepath.Join(disk, "filler")
	for range 30 {
		require.NoError(t, os.WriteFile(filler, make([]byte, 8192), 0o600))
		var writers sync.WaitGroup
		var written atomic.Int64
		for range 16 {
			writers.Go(func() {
				for Append(path, Record{Event: Exit, ID: "id", Reason: strings.Repeat("x", 700)}) == nil {
					written.Add(1)
				}
			})
		}
		writers.Wait()
		require.NoError(t, os.Remove(filler))
		require.NoError(t, Append(path, Record{Event: Exit, ID: "id"}))
		require.Equal(t, slices.Repeat([]string{"id"}, int(written.Load())+1), readAll(t, path))
		require.NoError(t, os.Remove(path))
	}
}

func TestTheLogIsNotWrittenThroughASymlink(t *testing.T) {
	path, target := filepath.Join(t.TempDir(), "audit.jsonl"), filepath.Join(t.TempDir(), "target")
	require.NoError(t, os.Symlink(target, path))
	require.Error(t, Append(path, Record{Event: Exit}))
	assert.NoFileExists(t, target)
}

func TestFollowGoesOnThroughRotationAndTruncation(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	ctx, cancel := context.WithCancel(t.Context())
	seen, ended := make(chan string), make(chan error)
	go func() {
		ended <- Read(ctx, path, true, func(e Entry) error {
			seen <- e.ID
			return nil
		})
	}()
	step := func(id string, before error) {
		require.NoError(t, before)
		require.NoError(t, Append(path, Record{Event: Admit, ID: id}))
		require.Equal(t, id, <-seen)
	}
	step("created", nil)
	step("appended", nil)
	step("after a rename", os.Rename(path, path+".1"))
	step("cut", os.Truncate(path, 0))
	cancel()
	require.NoError(t, <-ended)
}

func TestVersion1Opens(t *testing.T) {
	var records []Record
	require.NoError(t, Read(t.Context(), "testdata/v1.jsonl", false, func(e Entry) error {
		again, err := json.Marshal(e.Record)
		assert.JSONEq(t, string(e.Line), string(again))
		records = append(records, e.Record)
		return err
	}))
	require.Len(t, records, 4)
	assert.Equal(t, 137, *records[3].ExitCode)
}
