package integration

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// waitTimeout is how long a test waits for something that must happen. It is no measure of speed.
const waitTimeout = 2 * time.Minute

// result is how a program or a container ended.
type result struct {
	stdout, stderr string
	code           int
}

// runCommand runs a program. One that cannot be run, or hangs, gets the code -1.
func runCommand(stdin io.Reader, name string, args ...string) result {
	return runCommandWithin(5*waitTimeout, stdin, name, args...)
}

func runCommandWithin(limit time.Duration, stdin io.Reader, name string, args ...string) result {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdin = stdin
	cmd.Stdout = &stdout
	cmd.Stderr = &stderr
	if err := cmd.Run(); err != nil {
		if _, exited := errors.AsType[*exec.ExitError](err); !exited {
			return result{stderr: err.Error(), code: -1}
		}
	}
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// shell runs a script that must succeed, and returns its output.
func shell(t testing.TB, script string) string {
	got := runCommand(nil, "sh", "-ec", script)
	require.Zero(t, got.code, "%s: %s", script, got.stderr)
	return got.stdout
}

// bulkhead runs this build's command line.
func bulkhead(args ...string) result {
	return runCommand(nil, filepath.Join(binDir, "bulkhead"), args...)
}

// runInBackground runs a daemon until the test ends, and shows the end of its log if the test failed.
func runInBackground(t *testing.T, name string, args ...string) {
	log := must(os.CreateTemp("", "log"))
	cmd := exec.Command(name, args...)
	cmd.Stdout, cmd.Stderr = log, log
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		_ = cmd.Wait()
		_ = log.Close()
		if t.Failed() {
			t.Logf("the end of the log of %s:\n%s", filepath.Base(name), tail(log.Name(), 2500))
		}
	})
}

// eventually polls until a condition holds, and fails the test after waitTimeout.
func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	eventuallyWithin(t, waitTimeout, what, holds)
}

func eventuallyWithin(t testing.TB, limit time.Duration, what string, holds func() bool) {
	t.Helper()
	// The interval grows, so that polling takes little CPU from a slow machine.
	for began := time.Now(); !holds(); time.Sleep(min(10*time.Millisecond+time.Since(began)/20, time.Second)) {
		require.Less(t, time.Since(began), limit, "gave up waiting for %s", what)
	}
}

// writeFile writes a file, with any missing parent directories, and returns its path.
func writeFile(t testing.TB, path, text string) string {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

// writeScript writes an executable shell script, and returns its path.
func writeScript(t testing.TB, path, text string) string {
	t.Helper()
	require.NoError(t, os.Chmod(writeFile(t, path, "#!/bin/sh\n"+text), 0o755))
	return path
}

// readFile returns a file's text, or nothing if it is missing.
func readFile(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}

func dirNames(t *testing.T, dir string) (list []string) {
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		list = append(list, entry.Name())
	}
	return list
}

// mountForTest mounts something until the test ends.
func mountForTest(t testing.TB, source, target, fsType string, flags uintptr, data string) {
	require.NoError(t, os.MkdirAll(target, 0o755))
	require.NoError(t, unix.Mount(source, target, fsType, flags, data))
	t.Cleanup(func() { _ = unix.Unmount(target, unix.MNT_DETACH) })
}

// httpGet returns the body of a page, or the text of the error.
func httpGet(url string) string {
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: waitTimeout}).Get(url)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return string(body)
}

// inParallel calls do for 0 to total-1, from width goroutines.
func inParallel(total, width int, do func(i int)) {
	var workers sync.WaitGroup
	for first := range width {
		workers.Go(func() {
			for i := first; i < total; i += width {
				do(i)
			}
		})
	}
	workers.Wait()
}

// received reports whether a receive from c succeeds without blocking.
func received[T any](c <-chan T) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// tail returns the last bytes of a file.
func tail(path string, size int) string {
	text := readFile(path)
	return text[max(0, len(text)-size):]
}

// killAndWait kills a command that has been started, and reaps it.
func killAndWait(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}
