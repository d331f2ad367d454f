package audit

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func readAll(t *testing.T, paths ...string) (ids []string) {
	for _, path := range paths {
		require.NoError(t, Read(t.Context(), path, false, func(e Entry) error {
			ids = append(ids, cmp.Or(e.ID, "damaged"))
			return nil
		}))
	}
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
	files, _ := filepath.Glob(path + "*")
	assert.ElementsMatch(t, want, readAll(t, files...))
}

func TestATornLineDoesNotSwallowTheNext(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	require.NoError(t, os.WriteFile(path, []byte(`{"version":1,"eve`), 0o600))
	require.NoError(t, Append(path, Record{Event: Exit, ID: "next"}))
	assert.Equal(t, []string{"damaged", "next"}, readAll(t, path))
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
