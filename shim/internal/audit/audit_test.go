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

// readIDs returns the ID of each line in a log, or "damaged" for a line that is not a record.
func readIDs(t *testing.T, path string) (ids []string) {
	t.Helper()
	require.NoError(t, Query{Path: path, Decompress: gunzip}.Read(t.Context(), func(e *Entry) error {
		ids = append(ids, idOf(e))
		return nil
	}))
	return ids
}

func TestConcurrentAppendsAndRotationLoseNoRecord(t *testing.T) {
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

	assert.ElementsMatch(t, want, readIDs(t, path))
	files, _ := filepath.Glob(path + "*")
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		require.False(t, strings.Contains(string(text), "\n\n"), "a write in progress was mistaken for a torn one")
	}
}

func TestAppendStartsANewLineAfterATornWrite(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	require.NoError(t, os.WriteFile(path, []byte(`{"version":1,"eve`), 0o600))
	require.NoError(t, Append(path, Record{Event: Exit, ID: "next"}))
	assert.Equal(t, []string{"damaged", "next"}, readIDs(t, path))
}

func TestBlankFragmentKeepsAdjacentRecords(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	require.NoError(t, Append(path, Record{Event: Exit, ID: "before"}))
	torn, err := openLog(path)
	require.NoError(t, err)
	defer torn.Close()
	other, err := openLog(path)
	require.NoError(t, err)
	defer other.Close()

	// The other shim checked the end of the file before the fragment was written, so it adds no newline.
	fragment := []byte(`{"version":1,"event":"exec","args":["a`)
	require.NoError(t, writeOnce(torn, fragment))
	require.NoError(t, writeOnce(other, []byte(recordLine("after"))))
	assert.Equal(t, []string{"before", "damaged", "after"}, readIDs(t, path))

	require.NoError(t, blankFragment(torn, fragment))
	assert.Equal(t, []string{"before", "after"}, readIDs(t, path))
}

func TestAppendToAFullDiskLeavesOnlyWholeRecords(t *testing.T) {
	disk := t.TempDir()
	if err := unix.Mount("tmpfs", disk, "tmpfs", 0, "size=64k"); err != nil {
		t.Skipf("cannot mount a small tmpfs: %v", err)
	}
	defer func() { assert.NoError(t, unix.Unmount(disk, unix.MNT_DETACH)) }()

	path := filepath.Join(disk, "audit.jsonl")
	filler := filepath.Join(disk, "filler")
	record := Record{Event: Exit, ID: "id", Reason: strings.Repeat("x", 700)}
	for range 30 {
		require.NoError(t, os.WriteFile(filler, make([]byte, 8192), 0o600))
		var writers sync.WaitGroup
		var written atomic.Int64
		for range 16 {
			writers.Go(func() {
				for Append(path, record) == nil {
					written.Add(1)
				}
			})
		}
		writers.Wait()

		// Once there is space again, the next record must not be joined to a fragment.
		require.NoError(t, os.Remove(filler))
		require.NoError(t, Append(path, Record{Event: Exit, ID: "id"}))
		require.Equal(t, slices.Repeat([]string{"id"}, int(written.Load())+1), readIDs(t, path))
		require.NoError(t, os.Remove(path))
	}
}

func TestTheLogIsNotWrittenThroughASymlink(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	target := filepath.Join(t.TempDir(), "target")
	require.NoError(t, os.Symlink(target, path))
	require.Error(t, Append(path, Record{Event: Exit}))
	assert.NoFileExists(t, target)
}

func TestFollowContinuesAfterRenameAndTruncation(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	ctx, cancel := context.WithCancel(t.Context())
	seen, ended := make(chan string), make(chan error)
	go func() {
		ended <- Read(ctx, path, true, func(e Entry) error {
			seen <- e.ID
			return nil
		})
	}()
	appendAndAwait := func(id string) {
		require.NoError(t, Append(path, Record{Event: Admit, ID: id}))
		require.Equal(t, id, <-seen)
	}

	appendAndAwait("created")
	appendAndAwait("appended")
	require.NoError(t, os.Rename(path, path+".1"))
	appendAndAwait("after a rename")
	require.NoError(t, os.Truncate(path, 0))
	appendAndAwait("after a truncation")

	cancel()
	require.NoError(t, <-ended)
}

func TestVersion1RecordsRoundTrip(t *testing.T) {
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
