package terminal

import (
	"errors"
	"io"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func openPair(t *testing.T, open func() (*os.File, *os.File, error)) (master, other *os.File) {
	t.Helper()
	if _, err := os.Stat("/dev/ptmx"); err != nil {
		t.Skipf("this host has no ptys: %v", err)
	}
	master, other, err := open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = master.Close()
		_ = other.Close()
	})
	return master, other
}

func TestMasterReadsOutputAndSupportsDeadlines(t *testing.T) {
	for name, open := range map[string]func() (*os.File, *os.File, error){"pty": Open, "sockets": SocketPair} {
		t.Run(name, func(t *testing.T) {
			master, other := openPair(t, open)
			if _, err := other.WriteString("hi"); err != nil {
				t.Fatal(err)
			}
			buf := make([]byte, 2)
			if _, err := io.ReadFull(master, buf); err != nil || string(buf) != "hi" {
				t.Fatalf("read %q, %v", buf, err)
			}

			if err := master.SetReadDeadline(time.Now().Add(time.Millisecond)); err != nil {
				t.Fatal(err)
			}
			if _, err := master.Read(buf); !errors.Is(err, os.ErrDeadlineExceeded) {
				t.Errorf("got %v, want a timeout", err)
			}
		})
	}
}

func TestSlaveIsBlocking(t *testing.T) {
	_, slave := openPair(t, Open)
	if err := slave.SetReadDeadline(time.Now()); !errors.Is(err, os.ErrNoDeadline) {
		t.Errorf("got %v, want %v", err, os.ErrNoDeadline)
	}
}

func TestResize(t *testing.T) {
	master, slave := openPair(t, Open)
	if err := Resize(master, 132, 43); err != nil {
		t.Fatal(err)
	}
	size, err := unix.IoctlGetWinsize(int(slave.Fd()), unix.TIOCGWINSZ)
	if err != nil || size.Col != 132 || size.Row != 43 {
		t.Errorf("the slave's size is %+v, %v", size, err)
	}

	if err := Resize(nil, 1, 1); err != nil {
		t.Errorf("without a pty: %v", err)
	}
	_ = master.Close()
	if err := Resize(master, 1, 1); err == nil {
		t.Error("resized a closed pty")
	}
}
