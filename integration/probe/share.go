package main

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// share and visit find out whether a directory is one filesystem to two containers. share holds a socket, a FIFO, two
// locks, a mapping and a watch there. visit sends a token through each, and share reports where the token arrived.

const pageSize = 4096

// share serves visitors until it is killed.
func share(dir string) error {
	if err := os.Chdir(dir); err != nil {
		return err
	}
	if err := unix.Mkfifo("fifo", 0o666); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("mkfifo: %w", err)
	}
	fifo, err := unix.Open("fifo", unix.O_RDWR|unix.O_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("open the FIFO: %w", err)
	}
	if err := errors.Join(takeFlock(), takeFcntlLock()); err != nil {
		return fmt.Errorf("lock: %w", err)
	}
	page, err := mapPage()
	if err != nil {
		return fmt.Errorf("mmap: %w", err)
	}
	watch, err := unix.InotifyInit1(unix.IN_NONBLOCK)
	if err != nil {
		return err
	}
	if _, err := unix.InotifyAddWatch(watch, ".", unix.IN_CREATE); err != nil {
		return fmt.Errorf("watch: %w", err)
	}

	_ = os.Remove("socket") // An earlier server may have left it.
	listener, err := net.Listen("unix", "socket")
	if err != nil {
		return err
	}
	fmt.Println("sharing", dir)
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		token, _ := io.ReadAll(conn)
		report := func(name string, seen []byte) {
			if bytes.Contains(seen, token) {
				fmt.Fprintln(conn, name)
			}
		}
		report("socket", token)
		report("fifo", readPending(fifo))
		report("inotify", readPending(watch))
		report("mmap", page)
		_ = conn.Close()
	}
}

// visit prints the names of the mechanisms that reach the server, on one line.
func visit(dir string) error {
	if err := os.Chdir(dir); err != nil {
		return err
	}
	var working []string
	if errors.Is(takeFlock(), unix.EAGAIN) {
		working = append(working, "flock")
	}
	if errors.Is(takeFcntlLock(), unix.EAGAIN) {
		working = append(working, "fcntl")
	}

	// A step that fails here is missing from the server's report.
	token := rand.Text()
	if fifo, err := unix.Open("fifo", unix.O_WRONLY|unix.O_NONBLOCK, 0); err == nil {
		_, _ = unix.Write(fifo, []byte(token))
	}
	if page, err := mapPage(); err == nil {
		copy(page, token)
	}
	_ = os.WriteFile(token, nil, 0o600)
	defer os.Remove(token)

	report, err := exchange(token)
	fmt.Println(strings.Join(append(working, strings.Fields(report)...), " "))
	return err
}

func exchange(token string) (string, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: "socket"})
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(timeout))
	if _, err := io.WriteString(conn, token); err != nil {
		return "", err
	}
	if err := conn.CloseWrite(); err != nil {
		return "", err
	}
	report, err := io.ReadAll(conn)
	return string(report), err
}

// openForGood returns a descriptor that stays open until the process exits, as do the locks on it.
func openForGood(name string) (int, error) { return unix.Open(name, unix.O_RDWR|unix.O_CREAT, 0o666) }

func takeFlock() error {
	fd, err := openForGood("flock")
	if err != nil {
		return err
	}
	return unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB)
}

func takeFcntlLock() error {
	fd, err := openForGood("fcntl")
	if err != nil {
		return err
	}
	return unix.FcntlFlock(uintptr(fd), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
}

func mapPage() ([]byte, error) {
	fd, err := openForGood("mapped")
	if err != nil {
		return nil, err
	}
	if err := unix.Ftruncate(fd, pageSize); err != nil {
		return nil, err
	}
	return unix.Mmap(fd, 0, pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

// readPending returns what a nonblocking descriptor has to read.
func readPending(fd int) []byte {
	buf := make([]byte, 64<<10)
	n, _ := unix.Read(fd, buf)
	return buf[:max(n, 0)]
}
