package audit

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Entry is one line of the log.
type Entry struct {
	Record
	// Line is the text as stored, with any fields that a later release added. It is valid only during the visit.
	// For a line that is too large to read whole, it is the truncated Record.
	Line []byte
	// File and Number say where the line is.
	File   string
	Number int
	// Damaged is set when the line is not a record.
	Damaged bool
}

// Query says which log to read, and how. Its ID and Since only save work: the visitor must still filter the entries.
type Query struct {
	// Path is the current file. The rotated ones beside it are read first.
	Path string
	// ID passes over the lines in which no string starts with it.
	ID string
	// Since passes over the rotated files that were last written before it.
	Since time.Time
	// Follow waits for more records until the context ends.
	Follow bool

	// Decompress returns the text of a compressed file, or nil for any other. The caller supplies it so that the
	// shim, which only appends, links no decompressor.
	Decompress func(*bufio.Reader) (io.ReadCloser, error)
	// Unreadable is told of a file that cannot be read to its end. If it is nil, such a file ends the reading.
	Unreadable func(error)
	// CaughtUp is called, if it is set, before each wait for more records.
	CaughtUp func() error
}

const (
	followInterval = 100 * time.Millisecond
	// lateWrites is how long a file is followed after it has been deleted or moved away. A shim may still have it open.
	lateWrites = 5 * time.Second
)

// Read calls visit for each line of the log at path, which has no compressed file.
func Read(ctx context.Context, path string, follow bool, visit func(Entry) error) error {
	return Query{Path: path, Follow: follow}.Read(ctx, func(e *Entry) error { return visit(*e) })
}

// reader is the state of one Query.
type reader struct {
	Query
	scanner scanner
	names   *regexp.Regexp
	// progress is how much has been read of each content, by its head. A copy of a file goes on where the file ended.
	progress map[string]*position
	// finished has the rotated files that were read to their end, as they were then.
	finished map[stamp]bool
	// held has the files that have lately been the current one, oldest first.
	held []heldFile
}

type heldFile struct {
	*logFile
	until time.Time
}

// Read calls visit once for each line of the log, oldest first. The Entry is used again for the next line.
func (q Query) Read(ctx context.Context, visit func(*Entry) error) error {
	r := &reader{
		Query: q, scanner: scanner{visit: visit}, names: rotatedNames(q.Path),
		progress: map[string]*position{}, finished: map[stamp]bool{},
	}
	// JSON can spell other characters in several ways.
	needsEscape := func(c rune) bool { return c < ' ' || c > '~' || strings.ContainsRune(`"\/<>&`, c) }
	if q.ID != "" && !strings.ContainsFunc(q.ID, needsEscape) {
		r.scanner.needle = []byte(`"` + q.ID)
	}
	var err error
	info, statErr := os.Stat(q.Path)
	if statErr == nil && !info.Mode().IsRegular() {
		err = r.readPipe(ctx)
	} else {
		err = r.readFiles(ctx)
	}
	if failed, ok := errors.AsType[visitError](err); ok {
		return failed.error
	}
	if q.Follow && errors.Is(err, ctx.Err()) {
		return nil
	}
	return err
}

func (r *reader) readPipe(ctx context.Context) error {
	f, err := os.Open(r.Path)
	if err != nil {
		return err
	}
	defer f.Close()
	text, _, err := r.decompress(bufio.NewReader(pipe{f, r.caughtUp}))
	if err != nil {
		return err
	}
	defer text.Close()
	return r.scanner.scan(ctx, text, r.Path, &position{}, true)
}

// pipe calls caughtUp before each read, since that may wait.
type pipe struct {
	file     *os.File
	caughtUp func() error
}

func (p pipe) Read(buffer []byte) (int, error) {
	if err := p.caughtUp(); err != nil {
		return 0, err
	}
	return p.file.Read(buffer)
}

func (r *reader) caughtUp() error {
	if r.CaughtUp == nil {
		return nil
	}
	return r.CaughtUp()
}

func (r *reader) readFiles(ctx context.Context) error {
	defer r.release(func(heldFile) bool { return true })
	for ctx.Err() == nil {
		err := r.catchUp(ctx)
		if errors.Is(err, errRotated) {
			continue
		}
		if err != nil || !r.Follow {
			return err
		}
		if err := r.caughtUp(); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
		case <-time.After(followInterval):
		}
	}
	return ctx.Err()
}

// catchUp reads what is new in all the log's files.
func (r *reader) catchUp(ctx context.Context) error {
	began := time.Now()
	files, err := r.openFiles()
	if err != nil {
		return err
	}
	var rotated []*logFile
	var current *logFile
	for _, f := range files {
		if f.path == r.Path {
			current = f
		} else {
			rotated = append(rotated, f)
		}
	}
	defer closeFiles(rotated)
	r.sortRotated(rotated)
	if current != nil {
		r.release(func(h heldFile) bool { return h.stamp.inode == current.stamp.inode })
	}
	order := r.withHeld(rotated)
	if current != nil {
		order = append(order, current)
		r.held = append(r.held, heldFile{current, began.Add(lateWrites)})
	}
	for i, f := range order {
		// The copy that is being made of a file can end in the middle of a line.
		isCopy := slices.ContainsFunc(order[i+1:], func(later *logFile) bool { return later.head == f.head })
		if err := r.readFile(ctx, f, !r.Follow && !isCopy); err != nil {
			return err
		}
	}
	for _, f := range rotated {
		r.finished[f.stamp] = true
	}
	r.release(func(h heldFile) bool { return h.until.Before(began) })
	return nil
}

// withHeld adds the held files to the rotated ones. Content that has been begun is older than any that is new.
func (r *reader) withHeld(rotated []*logFile) []*logFile {
	var begun, refilled []*logFile
	for _, h := range r.held {
		h.err = r.readHead(h.logFile)
		if r.progress[h.head] != nil {
			begun = append(begun, h.logFile)
		} else {
			refilled = append(refilled, h.logFile)
		}
	}
	return slices.Concat(begun, rotated, refilled)
}

// release closes the held files that done selects.
func (r *reader) release(done func(heldFile) bool) {
	r.held = slices.DeleteFunc(r.held, func(h heldFile) bool {
		if !done(h) {
			return false
		}
		_ = h.file.Close()
		return true
	})
}

// readFile returns only the errors that end the reading.
func (r *reader) readFile(ctx context.Context, f *logFile, final bool) error {
	err := f.err
	if err == nil && f.head != "" {
		err = r.scanFile(ctx, f, final)
	}
	_, fromVisitor := errors.AsType[visitError](err)
	switch {
	case err == nil || fromVisitor || errors.Is(err, errRotated) || ctx.Err() != nil:
		return err
	case f.compressed && f.compressing:
		return nil
	case r.Unreadable == nil || f.path == r.Path:
		return fmt.Errorf("read %s: %w", f.path, err)
	}
	r.Unreadable(fmt.Errorf("read %s: %w", f.path, err))
	return nil
}

func (r *reader) scanFile(ctx context.Context, f *logFile, final bool) error {
	at := r.progress[f.head]
	if at == nil {
		at = &position{}
		r.progress[f.head] = at
	}
	if !f.compressed {
		return r.scanner.scan(ctx, &plainText{f, at.offset}, f.path, at, final)
	}
	text, err := r.content(f)
	if err != nil {
		return err
	}
	defer text.Close()
	_, err = io.CopyN(io.Discard, text, at.offset)
	if errors.Is(err, io.EOF) {
		return nil
	}
	if err != nil {
		return err
	}
	return r.scanner.scan(ctx, text, f.path, at, final)
}
