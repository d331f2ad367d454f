package audit

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func gunzip(file *bufio.Reader) (io.ReadCloser, error) {
	if magic, _ := file.Peek(2); string(magic) != "\x1f\x8b" {
		return nil, nil
	}
	return gzip.NewReader(file)
}

func gzipped(text string) string {
	var compressed strings.Builder
	w := gzip.NewWriter(&compressed)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return compressed.String()
}

// recordLine returns a stored record. Its time is derived from the ID's first byte, so that "a" is older than "b".
func recordLine(id string) string {
	timestamp := time.Unix(int64(id[0]), 0).Format(time.RFC3339)
	return fmt.Sprintf(`{"version":1,"time":%q,"event":"exit","id":%q}`+"\n", timestamp, id)
}

// logFiles maps the names of files to their contents.
type logFiles map[string]string

// writeLog creates the files in a new directory, and returns the path of the current one.
func writeLog(t *testing.T, files logFiles) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return filepath.Join(dir, "audit.jsonl")
}

func TestRotatedFilesAreReadOnceAndInOrder(t *testing.T) {
	a, b, c, d := recordLine("a"), recordLine("b"), recordLine("c"), recordLine("d")
	for name, layout := range map[string]struct {
		files logFiles
		want  string
	}{
		"numbers": {
			files: logFiles{
				"audit.jsonl.10.gz": gzipped(a),
				"audit.jsonl.2.gz":  gzipped(b),
				"audit.jsonl.1":     c,
				"audit.jsonl":       d,
			},
			want: "a b c d",
		},
		"a clock set back": {
			files: logFiles{"audit.jsonl.1": d, "audit.jsonl.0": b, "audit.jsonl": a},
			want:  "d b a",
		},
		"dates of any format": {
			files: logFiles{"audit.jsonl-31-12-2026.gz": gzipped(a), "audit.jsonl.20270101": b, "audit.jsonl.1": c},
			want:  "a b c",
		},
		"the extension is kept": {
			files: logFiles{"audit-20261225.jsonl.gz": gzipped(a), "audit.1.jsonl": b, "audit.jsonl": c},
			want:  "a b c",
		},
		"renamed by hand": {
			files: logFiles{"audit.jsonl.old": a},
			want:  "a",
		},
		"other logs": {
			files: logFiles{"audit-ci.jsonl": a, "audit-2.jsonl": b, "audit.jsonl2": c, "audit.jsonl": d},
			want:  "d",
		},
		"half copied": {
			files: logFiles{"audit.jsonl.1": a + b[:20], "audit.jsonl": a + b + c},
			want:  "a b c",
		},
		"half compressed": {
			files: logFiles{"audit.jsonl.1": a + b, "audit.jsonl.1.gz": gzipped(a + b)[:40], "audit.jsonl": c},
			want:  "a b c",
		},
		"no last newline": {
			files: logFiles{"audit.jsonl.2": a + b[:20], "audit.jsonl.1": strings.TrimSpace(c), "audit.jsonl": ""},
			want:  "a damaged c",
		},
		"blank first lines": {
			files: logFiles{"audit.jsonl.1": "  \n" + a, "audit.jsonl": "  \n" + b},
			want:  "a b",
		},
	} {
		t.Run(name, func(t *testing.T) {
			ids := readIDs(t, writeLog(t, layout.files))
			assert.Equal(t, layout.want, strings.Join(ids, " "))
		})
	}
}

func TestADamagedArchiveIsReportedAndTheRestIsRead(t *testing.T) {
	path := writeLog(t, logFiles{"audit.jsonl.1.gz": gzipped(recordLine("a"))[:15], "audit.jsonl": recordLine("b")})
	var seen []string
	query := Query{Path: path, Decompress: gunzip, Unreadable: func(err error) { seen = append(seen, err.Error()) }}
	require.NoError(t, query.Read(t.Context(), func(e *Entry) error {
		seen = append(seen, e.ID)
		return nil
	}))
	assert.Equal(t, []string{"read " + path + ".1.gz: unexpected EOF", "b"}, seen)
}

// rotate imitates logrotate with delaycompress: it shifts the archives, compresses the last rotated file, and then
// rotates the current one by a rename or by copytruncate. rotations is the number of earlier rotations.
func rotate(t *testing.T, path string, rotations int, copytruncate bool) {
	for i := rotations; i >= 2; i-- {
		_ = os.Rename(fmt.Sprint(path, ".", i, ".gz"), fmt.Sprint(path, ".", i+1, ".gz"))
	}
	previous, err := os.ReadFile(path + ".1")
	if err == nil {
		require.NoError(t, os.WriteFile(path+".2.gz", []byte(gzipped(string(previous))), 0o600))
		require.NoError(t, os.Remove(path+".1"))
	}

	if !copytruncate {
		require.NoError(t, os.Rename(path, path+".1"))
		return
	}
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path+".1", text, 0o600))
	require.NoError(t, os.Truncate(path, 0))
}

func TestFollowMissesNoRecordDuringRapidRotation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "audit.jsonl")
		ctx, cancel := context.WithCancel(t.Context())
		var want, got []string
		ended := make(chan error)
		go func() {
			ended <- Query{Path: path, Follow: true, Decompress: gunzip}.Read(ctx, func(e *Entry) error {
				got = append(got, idOf(e))
				return nil
			})
		}()

		random := rand.New(rand.NewPCG(3, 4))
		for rotations := range 40 {
			for range 1 + random.IntN(5) {
				id := strconv.Itoa(len(want))
				want = append(want, id)
				require.NoError(t, Append(path, Record{Event: Exit, ID: id}))
				if random.IntN(8) == 0 {
					time.Sleep(followInterval) // The follower wakes at the same moment, and races with this loop.
				}
			}
			rotate(t, path, rotations, random.IntN(2) == 0)
		}
		time.Sleep(time.Second)
		cancel()
		require.NoError(t, <-ended)
		assert.Equal(t, want, got)
	})
}

func TestFollowGetsALateWriteToAFileThatWasDeleted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := writeLog(t, logFiles{"audit.jsonl": recordLine("a")})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		shim, err := openLog(path)
		require.NoError(t, err)
		defer shim.Close()
		var got []string
		require.NoError(t, Read(ctx, path, true, func(e Entry) error {
			got = append(got, e.ID)
			switch e.ID {
			case "a":
				require.NoError(t, os.Remove(path))
				return Append(path, Record{Event: Exit, ID: "b"})
			case "b":
				return writeOnce(shim, []byte(recordLine("late")))
			}
			return nil
		}))
		assert.Equal(t, []string{"a", "b", "late"}, got)
	})
}

func TestCopytruncateDuringAReadLosesNothing(t *testing.T) {
	// Each half is larger than readSize, so the truncation happens between two reads of the file.
	var halves [2]strings.Builder
	var want, got []string
	for i := range 20_000 {
		want = append(want, strconv.Itoa(i))
		halves[i/10_000].WriteString(recordLine(want[i]))
	}
	path := writeLog(t, logFiles{"audit.jsonl": halves[0].String()})

	require.NoError(t, Read(t.Context(), path, false, func(e Entry) error {
		got = append(got, idOf(&e))
		if len(got) == 1 {
			rotate(t, path, 0, true)
			return os.WriteFile(path, []byte(halves[1].String()), 0o600)
		}
		return nil
	}))
	assert.Equal(t, strings.Join(want, " "), strings.Join(got, " "))
}

func TestALineOverTheLimitIsShownTruncated(t *testing.T) {
	const start = `{"version":1,"event":"refuse","id":"huge","changes":["first",`
	tooLong := start + `"` + strings.Repeat("x", maxLine+readSize) + `"]}` + "\n"
	tooManyEntries := start + strings.Repeat(`"",`, maxEntries) + `""]}` + "\n"
	notARecord := strings.Repeat("x", maxLine) + "\n"
	path := writeLog(t, logFiles{"audit.jsonl": tooLong + tooManyEntries + notARecord + recordLine("next")})

	type summary struct {
		number      int
		id          string
		truncated   bool
		firstChange string
		validJSON   bool
	}
	var got []summary
	require.NoError(t, Read(t.Context(), path, false, func(e Entry) error {
		s := summary{number: e.Number, id: idOf(&e), truncated: e.Truncated, validJSON: json.Valid(e.Line)}
		if len(e.Changes) > 0 {
			s.firstChange = e.Changes[0]
		}
		got = append(got, s)
		return nil
	}))
	assert.Equal(t, []summary{
		{number: 1, id: "huge", truncated: true, firstChange: "first", validJSON: true},
		{number: 2, id: "huge", truncated: true, firstChange: "first", validJSON: true},
		{number: 3, id: "damaged"},
		{number: 4, id: "next", validJSON: true},
	}, got)
}

// FuzzScan checks that the search for an ID finds the same lines as decoding every line, however the reads are split.
func FuzzScan(f *testing.F) {
	seed := recordLine("ab") + "\n" + recordLine("b") + `junk "ab` + "\n" +
		recordLine("ba")[:30] + recordLine("abc") + strings.TrimSpace(recordLine("ab"))
	f.Add(seed, "ab")

	f.Fuzz(func(t *testing.T, text, id string) {
		if strings.Contains(id, "\n") {
			return
		}
		needle := []byte(`"` + id)
		scan := func(search []byte, r io.Reader) (found []string) {
			s := scanner{needle: search, visit: func(e *Entry) error {
				if bytes.Contains(e.Line, needle) {
					found = append(found, fmt.Sprintf("%d %s", e.Number, e.Line))
				}
				return nil
			}}
			var pos position
			require.NoError(t, s.scan(t.Context(), r, "", &pos, true))
			require.Equal(t, position{offset: int64(len(text)), lines: strings.Count(text, "\n")}, pos)
			return found
		}

		want := scan(nil, iotest.OneByteReader(strings.NewReader(text)))
		got := scan(needle, strings.NewReader(text))
		require.Equal(t, want, got)
	})
}
