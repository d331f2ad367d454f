package stdio

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/reap"
	"github.com/bulkhead-runtime/bulkhead/internal/terminal"
)

func tempPath(t *testing.T, name string) string {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	return filepath.Join(dir, name)
}

func newFIFO(t *testing.T) string {
	path := tempPath(t, "fifo")
	require.NoError(t, unix.Mkfifo(path, 0o600))
	return path
}

func openAsClient(t *testing.T, fifo string, flag int) *os.File {
	file, err := os.OpenFile(fifo, flag|unix.O_NONBLOCK, 0)
	require.NoError(t, err)
	t.Cleanup(func() { closeFiles(file) })
	return file
}

func mustOpen(t *testing.T, config Config) *IO {
	config.UID = os.Getuid()
	config.GID = os.Getgid()
	s, err := Open(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(s.Close)
	return s
}

// openAndLeave opens a process's stdio for a client that then goes away. It also returns the path of stdout's FIFO.
func openAndLeave(t *testing.T) (*IO, string) {
	fifo := newFIFO(t)
	client := openAsClient(t, fifo, os.O_RDONLY)
	s := mustOpen(t, Config{Stdout: fifo})
	require.NoError(t, client.Close())
	return s, fifo
}

// inherit returns a process's own copy of one of its ends.
func inherit(t *testing.T, end *os.File) *os.File {
	fd, err := unix.FcntlInt(end.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	require.NoError(t, err)
	file := os.NewFile(uintptr(fd), "inherited")
	t.Cleanup(func() { closeFiles(file) })
	return file
}

func write(t *testing.T, file *os.File, text string) {
	_, err := file.WriteString(text)
	require.NoError(t, err)
}

func readAll(t *testing.T, file *os.File) string {
	data, err := io.ReadAll(file)
	require.NoError(t, err)
	return string(data)
}

func readExactly(t *testing.T, file *os.File, want string) {
	data := make([]byte, len(want))
	_, err := io.ReadFull(file, data)
	require.NoError(t, err)
	assert.Equal(t, want, string(data))
}

func TestAProcessWithoutStreamsGetsNoPipes(t *testing.T) {
	assert.Zero(t, mustOpen(t, Config{}).ProcessEnds())
}

func TestOutputArrivesWholeAndEndsWithTheProcess(t *testing.T) {
	fifo := newFIFO(t)
	client := openAsClient(t, fifo, os.O_RDONLY)
	s := mustOpen(t, Config{Stdout: "fifo://" + fifo})
	stdout := inherit(t, s.ProcessEnds().Stdout)
	s.CloseProcessEnds()

	want := bytes.Repeat([]byte("0123456789"), 100_000)
	go func() {
		defer stdout.Close()
		_, _ = stdout.Write(want)
	}()
	assert.Equal(t, string(want), readAll(t, client))
}

func TestCloseDeliversTheLastOutputAndDoesNotWaitForAChild(t *testing.T) {
	log := tempPath(t, "logs/app.log")
	s := mustOpen(t, Config{Stdout: "file://" + log, Stderr: "file://" + log})
	heldByChild := inherit(t, s.ProcessEnds().Stderr)

	write(t, heldByChild, "last words")
	s.Close()

	logged, err := os.ReadFile(log)
	require.NoError(t, err)
	assert.Equal(t, "last words", string(logged))
}

func TestFlushGivesUpOnAClientThatDoesNotReadAndKeepsItsOutput(t *testing.T) {
	fifo := newFIFO(t)
	client := openAsClient(t, fifo, os.O_RDONLY)
	s := mustOpen(t, Config{Stdout: fifo})
	stdout := inherit(t, s.ProcessEnds().Stdout)
	s.CloseProcessEnds()

	// This is more than the FIFO holds, so the shim is blocked in a write.
	want := string(make([]byte, 100<<10))
	write(t, stdout, want)
	require.NoError(t, stdout.Close())
	s.Flush(t.Context())

	assert.Equal(t, want, readAll(t, client))
}

func TestAChildsOutputStillArrivesAfterFlush(t *testing.T) {
	fifo := newFIFO(t)
	client := openAsClient(t, fifo, os.O_RDONLY)
	s := mustOpen(t, Config{Stdout: fifo})
	heldByChild := inherit(t, s.ProcessEnds().Stdout)
	s.CloseProcessEnds()

	write(t, heldByChild, "parent")
	readExactly(t, client, "parent")
	s.Flush(t.Context())

	write(t, heldByChild, "child")
	readExactly(t, client, "child")
	s.Close()
	assert.Empty(t, readAll(t, client))
}

func TestFlushSeesThatTheClientHasGoneAndKeepsTheOutputForIt(t *testing.T) {
	// The larger size is more than the FIFO holds, so the shim is blocked in a write.
	for _, size := range []int{100, 100 << 10} {
		s, fifo := openAndLeave(t)
		heldByChild := inherit(t, s.ProcessEnds().Stdout)

		parents := string(make([]byte, size))
		write(t, heldByChild, parents)
		// Unlike Flush, this would wait forever for a blocked write, unless it saw that the client has gone.
		s.outputs[stdoutIndex].flush(t.Context())
		write(t, heldByChild, "child")

		readExactly(t, openAsClient(t, fifo, os.O_RDONLY), parents+"child")
	}
}

func TestOutputWaitsForAClientThatComesLate(t *testing.T) {
	fifo := newFIFO(t)
	s := mustOpen(t, Config{Stdout: fifo})

	write(t, s.ProcessEnds().Stdout, "kept")
	readExactly(t, openAsClient(t, fifo, os.O_RDONLY), "kept")
}

func TestOutputWaitsInAFIFOThatHasBeenRenamed(t *testing.T) {
	s, fifo := openAndLeave(t)
	require.NoError(t, os.Rename(fifo, fifo+".moved"))

	write(t, s.ProcessEnds().Stdout, "kept")
	s.Flush(t.Context())
	client := openAsClient(t, fifo+".moved", os.O_RDONLY)
	s.Close()
	assert.Equal(t, "kept", readAll(t, client))
}

func TestOutputWaitsForAClientThatRestarts(t *testing.T) {
	s, fifo := openAndLeave(t)

	write(t, s.ProcessEnds().Stdout, "kept")
	readExactly(t, openAsClient(t, fifo, os.O_RDONLY), "kept")
}

func TestCloseDoesNotWaitForAClientThatHasGone(t *testing.T) {
	s, _ := openAndLeave(t)
	stdout := inherit(t, s.ProcessEnds().Stdout)

	// This is more than the FIFO holds, so the shim is blocked in a write.
	write(t, stdout, string(make([]byte, 100<<10)))
	s.Close()

	_, err := stdout.WriteString("more")
	require.ErrorIs(t, err, unix.EPIPE)
}

func TestInputEndsOnlyAfterCloseStdin(t *testing.T) {
	fifo := newFIFO(t)
	s := mustOpen(t, Config{Stdin: fifo})

	for _, text := range []string{"before ", "after a restart"} {
		client := openAsClient(t, fifo, os.O_WRONLY)
		write(t, client, text)
		require.NoError(t, client.Close())
		readExactly(t, s.ProcessEnds().Stdin, text)
	}
	s.CloseStdin()
	assert.Empty(t, readAll(t, s.ProcessEnds().Stdin))
}

func TestATerminalGetsCtrlDAtTheEndOfItsInput(t *testing.T) {
	stdin, stdout := newFIFO(t), newFIFO(t)
	screen := openAsClient(t, stdout, os.O_RDONLY)
	s := mustOpen(t, Config{Stdin: stdin, Stdout: stdout, Terminal: true})
	assert.Zero(t, s.ProcessEnds())

	master, peer, err := terminal.SocketPair()
	require.NoError(t, err)
	defer peer.Close()
	s.AttachConsole(master)

	write(t, peer, "$ ")
	readExactly(t, screen, "$ ")

	keyboard := openAsClient(t, stdin, os.O_WRONLY)
	write(t, keyboard, "ls\n")
	require.NoError(t, keyboard.Close())
	s.CloseStdin()
	readExactly(t, peer, "ls\n\x04")
}

func TestOnlyAFIFOIsOpenedByItsPath(t *testing.T) {
	canary := tempPath(t, "canary")
	require.NoError(t, os.WriteFile(canary, nil, 0o600))
	link := tempPath(t, "link")
	require.NoError(t, os.Symlink(newFIFO(t), link))

	for _, path := range []string{canary, link} {
		for _, config := range []Config{{Stdin: path}, {Stdout: path}, {Stderr: path}} {
			_, err := Open(t.Context(), config)
			require.ErrorContains(t, err, path)
		}
	}
}

func newLogger(t *testing.T, script string) string {
	require.NoError(t, reap.Start())
	path := tempPath(t, "logger")
	require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\n"+script), 0o700))
	return path
}

func TestALoggerHasWrittenEverythingWhenCloseReturns(t *testing.T) {
	logger := newLogger(t, `exec 5>&-; { echo "$CONTAINER_ID"; cat <&3; cat <&4; } >"$0.log"`)
	s := mustOpen(t, Config{Stdout: "binary://" + logger, ID: "app"})

	write(t, s.ProcessEnds().Stdout, "out\n")
	write(t, s.ProcessEnds().Stderr, "err\n")
	s.Close()

	logged, err := os.ReadFile(logger + ".log")
	require.NoError(t, err)
	assert.Equal(t, "app\nout\nerr\n", string(logged))
}

func TestALoggerThatCrashesIsNotTakenToBeReady(t *testing.T) {
	_, err := Open(t.Context(), Config{Stdout: "binary-v2://" + newLogger(t, "exit 1")})
	require.ErrorContains(t, err, "never became ready")
}

func TestOnlyThePathsOfFIFOsAndLogFilesAreResolved(t *testing.T) {
	config := Config{Stdin: "fifo:///in", Stdout: "file:///a%20log", Stderr: "binary:///logger"}
	resolved := config.ResolvePaths(func(path string) string { return "/real" + path })
	assert.Equal(t, []string{"/real/in", "file:///real/a%20log", "binary:///logger"}, resolved.Streams())
}
