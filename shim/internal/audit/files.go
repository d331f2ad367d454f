package audit

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// maxHead is how much of a file's first line identifies it.
const maxHead = 4096

// logFile is the current file of a log, or a rotated one.
type logFile struct {
	path string
	// file is nil if it could not be opened, and err says why it cannot be read.
	file  *os.File
	err   error
	stamp stamp
	// head is its first line, which is at headOffset. A record has a time in nanoseconds and an ID, so this tells what
	// a file holds, whatever renaming, copying or compressing has been done to it.
	head       string
	headOffset int64
	began      time.Time
	compressed bool
	// compressing is set while the file that it is being made from still exists, so it may not be complete.
	compressing bool
}

// stamp changes when a file's content does, but not when it is renamed.
type stamp struct {
	inode    uint64
	size     int64
	modified int64
}

func stampOf(info fs.FileInfo) stamp {
	return stamp{info.Sys().(*syscall.Stat_t).Ino, info.Size(), info.ModTime().UnixNano()}
}

// rotatedNames matches the log's name and those that rotation gives it: audit.jsonl.1, audit.jsonl-20261225.gz or
// audit.jsonl.old, and under logrotate's extension directive audit.1.jsonl or audit-20261225.jsonl.gz.
func rotatedNames(path string) *regexp.Regexp {
	name := strings.ToValidUTF8(filepath.Base(path), "\uFFFD")
	stem := regexp.QuoteMeta(strings.TrimSuffix(name, filepath.Ext(name)))
	extension := regexp.QuoteMeta(filepath.Ext(name))
	return regexp.MustCompile(`^(?:` + stem + extension + `(?:[-._].+)?|` + stem + `(?:\.\d+|[-._]\d[-._\d]{5,})` + extension + `(?:\.\w+)?)$`)
}

// list returns the log's regular files by their paths.
func (r *reader) list() (map[string]stamp, error) {
	paths := []string{r.Path}
	dir := filepath.Dir(r.Path)
	entries, err := os.ReadDir(dir)
	// A file can be readable in a directory that is not.
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
		return nil, err
	}
	for _, entry := range entries {
		if entry.Name() != filepath.Base(r.Path) && r.names.MatchString(entry.Name()) {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	found := map[string]stamp{}
	for _, path := range paths {
		info, err := os.Stat(path)
		if err != nil && path == r.Path && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		if err == nil && info.Mode().IsRegular() {
			found[path] = stampOf(info)
		}
	}
	return found, nil
}

var errRotated = errors.New("the log was rotated while it was read")

// openFiles opens the current file, and the rotated ones that may have something new. They are in no order.
// It returns errRotated if any was renamed meanwhile, since one could then be missing.
func (r *reader) openFiles() ([]*logFile, error) {
	listed, err := r.list()
	if err != nil {
		return nil, err
	}
	if len(listed) == 0 && !r.Follow {
		return nil, &fs.PathError{Op: "open", Path: r.Path, Err: fs.ErrNotExist}
	}
	var files []*logFile
	for path, stamp := range listed {
		tooOld := time.Unix(0, stamp.modified).Before(r.Since)
		if path != r.Path && (tooOld || r.finished[stamp]) {
			continue
		}
		f := &logFile{path: path, stamp: stamp}
		source := strings.TrimSuffix(path, filepath.Ext(path))
		_, hasSource := listed[source]
		f.compressing = hasSource && source != r.Path
		f.file, f.err = os.Open(path)
		if f.err == nil {
			f.err = r.readHead(f)
		}
		files = append(files, f)
	}
	after, err := r.list()
	if err == nil && !maps.EqualFunc(listed, after, func(a, b stamp) bool { return a.inode == b.inode && a.size <= b.size }) {
		err = errRotated
	}
	if err != nil {
		closeFiles(files)
		return nil, err
	}
	return files, nil
}

func closeFiles(files []*logFile) {
	for _, f := range files {
		_ = f.file.Close() // a nil one only gives an error
	}
}

// content returns the file's text from its start.
func (r *reader) content(f *logFile) (io.ReadCloser, error) {
	raw := bufio.NewReader(io.NewSectionReader(f.file, 0, math.MaxInt64))
	text, compressed, err := r.decompress(raw)
	f.compressed = compressed
	return text, err
}

func (r *reader) decompress(raw *bufio.Reader) (_ io.ReadCloser, compressed bool, _ error) {
	if r.Decompress != nil {
		text, err := r.Decompress(raw)
		if text != nil || err != nil {
			return text, true, err
		}
	}
	return io.NopCloser(raw), false, nil
}

func (r *reader) readHead(f *logFile) error {
	content, err := r.content(f)
	if err != nil {
		return err
	}
	defer content.Close()
	text := bufio.NewReaderSize(content, maxHead)
	f.head, f.headOffset = "", 0
	for {
		line, err := text.ReadSlice('\n')
		head := bytes.TrimSpace(line)
		switch {
		case len(head) > 0:
			f.head = string(head)
			f.headOffset += int64(bytes.Index(line, head))
			var first Record
			_ = new(decoder).decode(head, &first) // the time comes early, so the line need not be whole
			f.began = first.Time
			return nil
		case errors.Is(err, io.EOF):
			return nil
		case err != nil && !errors.Is(err, bufio.ErrBufferFull):
			return err
		}
		f.headOffset += int64(len(line))
	}
}

// sortRotated puts the oldest first. Rotation's numbers tell the order if every file has one, even if the clock has
// been set back. Otherwise their first records do, since a date in a name can have any format.
func (r *reader) sortRotated(files []*logFile) {
	stem := strings.TrimSuffix(filepath.Base(r.Path), filepath.Ext(r.Path))
	number := func(f *logFile) int {
		const mostDigits = 4 // more are a date
		for part := range strings.SplitSeq(strings.TrimPrefix(filepath.Base(f.path), stem), ".") {
			n, err := strconv.ParseUint(part, 10, 16)
			if err == nil && len(part) <= mostDigits {
				return int(n)
			}
		}
		return -1
	}
	numbered := !slices.ContainsFunc(files, func(f *logFile) bool { return number(f) < 0 })
	slices.SortFunc(files, func(a, b *logFile) int {
		byNumber := cmp.Compare(number(b), number(a))
		if numbered && byNumber != 0 {
			return byNumber
		}
		return cmp.Or(a.began.Compare(b.began), byNumber, cmp.Compare(a.path, b.path))
	})
}

// plainText reads a file that is not compressed from an offset. It fails with errRotated once the file has been
// truncated, as logrotate's copytruncate does, since what is then at that offset belongs to other records.
type plainText struct {
	*logFile
	offset int64
}

func (p *plainText) Read(buffer []byte) (int, error) {
	n, err := p.file.ReadAt(buffer, p.offset)
	head := make([]byte, len(p.head))
	_, headErr := p.file.ReadAt(head, p.headOffset)
	if headErr != nil && !errors.Is(headErr, io.EOF) {
		return 0, headErr
	}
	if string(head) != p.head {
		return 0, errRotated
	}
	p.offset += int64(n)
	return n, err
}
