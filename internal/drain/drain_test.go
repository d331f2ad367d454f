package drain

import (
	"errors"
	"io"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func newPipe(t *testing.T) (readEnd, writeEnd *os.File) {
	t.Helper()
	readEnd, writeEnd, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = readEnd.Close()
		_ = writeEnd.Close()
	})
	return readEnd, writeEnd
}

func write(t *testing.T, file *os.File, text string) {
	t.Helper()
	if _, err := file.WriteString(text); err != nil {
		t.Fatal(err)
	}
}

func expectAll(t *testing.T, r io.Reader, want string) {
	t.Helper()
	got, err := io.ReadAll(r)
	if err != nil || string(got) != want {
		t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

func TestReadsUntilEOFWithoutStop(t *testing.T) {
	readEnd, writeEnd := newPipe(t)
	write(t, writeEnd, "all of it")
	_ = writeEnd.Close()

	r := NewReader(readEnd)
	expectAll(t, r, "all of it")
	if r.Stopped() {
		t.Error("Stopped is true although the pipe ended")
	}
}

func TestStopDeliversBufferedOutputWhileAChildHoldsThePipe(t *testing.T) {
	readEnd, writeEnd := newPipe(t)
	write(t, writeEnd, "from the process")

	r := NewReader(readEnd)
	r.Stop()
	expectAll(t, r, "from the process")
	if !r.Stopped() {
		t.Error("Stopped is false")
	}

	// The Reader stays at EOF, and the child's output can be read from the file.
	r.Stop()
	write(t, writeEnd, "from its child")
	_ = writeEnd.Close()
	expectAll(t, r, "")
	expectAll(t, readEnd, "from its child")
}

func TestStopWakesABlockedRead(t *testing.T) {
	readEnd, _ := newPipe(t)
	r := NewReader(readEnd)
	time.AfterFunc(10*time.Millisecond, r.Stop)
	expectAll(t, r, "")
}

func TestABusyChildCannotDelayTheEnd(t *testing.T) {
	readEnd, writeEnd := newPipe(t)
	r := NewReader(readEnd)
	r.Stop()

	buf := make([]byte, 3000)
	total := 0
	for total <= MaxBuffered {
		write(t, writeEnd, string(buf))
		n, err := r.Read(buf)
		total += n
		if err != nil {
			break
		}
	}
	if total != MaxBuffered {
		t.Errorf("read %d bytes after Stop, want %d", total, MaxBuffered)
	}
}

func TestDupOfABlockingFileSupportsDeadlines(t *testing.T) {
	readEnd, _ := newPipe(t)
	if err := Control(readEnd, func(fd int) error { return unix.SetNonblock(fd, false) }); err != nil {
		t.Fatal(err)
	}
	dup, err := Dup(readEnd)
	if err != nil {
		t.Fatal(err)
	}
	defer dup.Close()
	_ = readEnd.Close()

	if err := dup.SetReadDeadline(time.Now().Add(time.Millisecond)); err != nil {
		t.Fatal(err)
	}
	if _, err := dup.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v, want a timeout", err)
	}
	if _, err := Dup(readEnd); err == nil {
		t.Error("duplicated a closed file")
	}
}

func TestGrowBufferMakesRoomWithoutAReader(t *testing.T) {
	GrowBuffer(nil)

	_, writeEnd := newPipe(t)
	GrowBuffer(writeEnd)
	_ = writeEnd.SetWriteDeadline(time.Now().Add(5 * time.Second))
	if n, err := writeEnd.Write(make([]byte, MaxBuffered)); err != nil {
		t.Errorf("wrote only %d bytes: %v", n, err)
	}
}

func TestCloseWriteEndsThePeersInput(t *testing.T) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	sender := os.NewFile(uintptr(fds[0]), "sender")
	defer sender.Close()
	receiver := os.NewFile(uintptr(fds[1]), "receiver")
	defer receiver.Close()

	write(t, sender, "last words")
	if err := CloseWrite(sender); err != nil {
		t.Fatal(err)
	}
	expectAll(t, receiver, "last words")
}
