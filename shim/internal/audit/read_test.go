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
	var packed strings.Builder
	w := gzip.NewWriter(&packed)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return packed.String()
}

// lineOf returns a record whose time is in the order of its ID's first letter.
func lineOf(id string) string {
	return fmt.Sprintf(`{"version":1,"time":%q,"event":"exit","id":%q}`+"\n", time.Unix(int64(id[0]), 0).Format(time.RFC3339), id)
}

func logOf(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return filepath.Join(dir, "audit.jsonl")
}

func TestRotatedFilesAreReadOnceAndInOrder(t *testing.T) {
	a, b, c, d := lineOf("a"), lineOf("b"), lineOf("c"), lineOf("d")
	for name, layout := range map[string]struct {
		files map[string]string
		want  string
	}{
		"numbers":               {map[string]string{"audit.jsonl.10.gz": gzipped(a), "audit.jsonl.2.gz": gzipped(b), "audit.jsonl.1": c, "audit.jsonl": d}, "a b c d"},
		"a clock set back":      {map[string]string{"audit.jsonl.1": d, "audit.jsonl.0": b, "audit.jsonl": a}, "d b a"},
		"dates of any format":   {map[string]string{"audit.jsonl-31-12-2026.gz": gzipped(a), "audit.jsonl.20270101": b, "audit.jsonl.1": c}, "a b c"},
		"the extension is kept": {map[string]string{"audit-20261225.jsonl.gz": gzipped(a), "audit.1.jsonl": b, "audit.jsonl": c}, "a b c"},
		"renamed by hand":       {map[string]string{"audit.jsonl.old": a}, "a"},
		"other logs":            {map[string]string{"audit-ci.jsonl": a, "audit-2.jsonl": b, "audit.jsonl2": c, "audit.jsonl": d}, "d"},
		"half copied":           {map[string]string{"audit.jsonl.1": a + b[:20], "audit.jsonl": a + b + c}, "a b c"},
		"half compressed":       {map[string]string{"audit.jsonl.1": a + b, "audit.jsonl.1.gz": gzipped(a + b)[:40], "audit.jsonl": c}, "a b c"},
		"no last newline":       {map[string]string{"audit.jsonl.2": a + b[:20], "audit.jsonl.1": strings.TrimSpace(c), "audit.jsonl": ""}, "a damaged c"},
		"blank first lines":     {map[string]string{"audit.jsonl.1": "  \n" + a, "audit.jsonl": "  \n" + b}, "a b"},
	} {
		assert.Equal(t, layout.want, strings.Join(readAll(t, logOf(t, layout.files)), " "), name)
	}
}

func TestADamagedArchiveIsReportedAndTheRestIsRead(t *testing.T) {
	path := logOf(t, map[string]string{"audit.jsonl.1.gz": gzipped(lineOf("a"))[:15], "audit.jsonl": lineOf("b")})
	var seen []string
	query := Query{Path: path, Decompress: gunzip, Unreadable: func(err error) { seen = append(seen, err.Error()) }}
	require.NoError(t, query.Read(t.Context(), func(e *Entry) error {
		seen = append(seen, e.ID)
		return nil
	}))
	assert.Equal(t, []string{"read " + path + ".1.gz: unexpected EOF", "b"}, seen)
}

// rotate does what logrotate does, by a rename or by copytruncate, and compresses the file before.
func rotate(t *testing.T, path string, rotations int, copies bool) {
	for i := rotations; i >= 2; i-- {
		_ = os.Rename(fmt.Sprint(path, ".", i, ".gz"), fmt.Sprint(path, ".", i+1, ".gz"))
	}
	if previous, err := os.ReadFile(path + ".1"); err == nil {
		require.NoError(t, os.WriteFile(path+".2.gz", []byte(gzipped(string(previous))), 0o600))
		require.NoError(t, os.Remove(path+".1"))
	}
	if !copies {
		require.NoError(t, os.Rename(path, path+".1"))
		return
	}
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path+".1", text, 0o600))
	require.NoError(t, os.Truncate(path, 0))
}

func TestFollowMissesNothingHoweverQuickTheRotations(t *testing.T) {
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
				want = append(want, strconv.Itoa(len(want)))
				require.NoError(t, Append(path, Record{Event: Exit, ID: want[len(want)-1]}))
				if random.IntN(8) == 0 {
					time.Sleep(followInterval) // the follower wakes at the same moment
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
		path := logOf(t, map[string]string{"audit.jsonl": lineOf("a")})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		shim, err := open(path)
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
				return writeOnce(shim, []byte(lineOf("late")))
			}
			return nil
		}))
		assert.Equal(t, []string{"a", "b", "late"}, got)
	})
}

func TestCopytruncateDuringAReadLosesNothing(t *testing.T) {
	var text [2]strings.Builder
	var want, got []string
	for i := range 20_000 {
		want = append(want, strconv.Itoa(i))
		text[i/10_000].WriteString(lineOf(want[i]))
	}
	path := logOf(t, map[string]string{"audit.jsonl": text[0].String()})
	require.NoError(t, Read(t.Context(), path, false, func(e Entry) error {
		got = append(got, idOf(&e))
		if len(got) == 1 {
			rotate(t, path, 0, true)
			return os.WriteFile(path, []byte(text[1].String()), 0o600)
		}
		return nil
	}))
	assert.Equal(t, strings.Join(want, " "), strings.Join(got, " "))
}

func TestALineOverTheLimitIsShownTruncated(t *testing.T) {
	const start = `{"version":1,"event":"refuse","id":"huge","changes":["first",`
	path := logOf(t, map[string]string{"audit.jsonl": start + `"` + strings.Repeat("x", maxLine+readSize) + "\"]}\n" +
		start + strings.Repeat(`"",`, maxEntries) + "\"\"]}\n" + strings.Repeat("x", maxLine) + "\n" + lineOf("next")})
	var got []string
	require.NoError(t, Read(t.Context(), path, false, func(e Entry) error {
		got = append(got, fmt.Sprintln(e.Number, idOf(&e), e.Truncated, e.Changes[:min(1, len(e.Changes))], json.Valid(e.Line)))
		return nil
	}))
	assert.Equal(t, "1 huge true [first] true\n2 huge true [first] true\n3 damaged false [] false\n4 next false [] true\n", strings.Join(got, ""))
}

// FuzzScan holds the search for an ID to reading every line, however the reads are split.
func FuzzScan(f *testing.F) {
	f.Add(lineOf("ab")+"\n"+lineOf("b")+`junk "ab`+"\n"+lineOf("ba")[:30]+lineOf("abc")+strings.TrimSpace(lineOf("ab")), "ab")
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
			var at position
			require.NoError(t, s.scan(t.Context(), r, "", &at, true))
			require.Equal(t, position{int64(len(text)), strings.Count(text, "\n")}, at)
			return found
		}
		require.Equal(t, scan(nil, iotest.OneByteReader(strings.NewReader(text))), scan(needle, strings.NewReader(text)))
	})
}
