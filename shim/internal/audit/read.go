package audit

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"time"
)

// Entry is one line of the log.
type Entry struct {
	Record
	// Line is the text as stored, with any fields that a later release added.
	Line []byte
	// Damaged is set when the line is not a record.
	Damaged bool
}

const followInterval = 100 * time.Millisecond

// Read calls visit for each line of the log at path. With follow it then waits
// for more until ctx ends, and goes on through rotation and truncation.
func Read(ctx context.Context, path string, follow bool, visit func(Entry) error) error {
	for {
		f, err := os.Open(path)
		if err == nil {
			err = errors.Join(readFile(ctx, f, follow, visit), f.Close())
		} else if follow && errors.Is(err, fs.ErrNotExist) {
			err = nil
			pause(ctx)
		}
		if err != nil || !follow || ctx.Err() != nil {
			return err
		}
	}
}

// readFile returns when the file is no longer the log, or has started again.
func readFile(ctx context.Context, f *os.File, follow bool, visit func(Entry) error) error {
	lines := bufio.NewReader(f)
	var line []byte
	var offset int64
	for last := !follow; ; {
		part, err := lines.ReadBytes('\n')
		line, offset = append(line, part...), offset+int64(len(part))
		if string(line) == "\n" {
			line = nil // from a writer that took another's write in progress for a torn one
		} else if err == nil || last && len(line) > 0 {
			entry := Entry{Line: bytes.TrimSuffix(line, []byte{'\n'})}
			entry.Damaged = json.Unmarshal(line, &entry.Record) != nil || entry.Event == ""
			if err := visit(entry); err != nil {
				return err
			}
			line = nil
		}
		switch {
		case err == nil:
		case !errors.Is(err, io.EOF):
			return err
		case last || ctx.Err() != nil:
			return nil //nolint:nilerr // The end of the file, or of following it.
		default:
			// Read once more after a rotation: a shim may have had the old file open.
			last = replaced(f, offset)
			pause(ctx)
		}
	}
}

func replaced(f *os.File, offset int64) bool {
	held, err := f.Stat()
	current, currentErr := os.Stat(f.Name())
	return err != nil || currentErr == nil && (!os.SameFile(held, current) || current.Size() < offset)
}

func pause(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(followInterval):
	}
}
