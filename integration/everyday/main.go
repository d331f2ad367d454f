// Command everyday holds the probes of the differential test. A probe does something that ordinary programs do, and
// describes what happened in words that are the same on every Linux host.
//
//	everyday list GROUP           prints the names of the probes in a group: file, shared or system
//	everyday serve                runs the probes and the peer's actions that stdin names
//	everyday child NAME [ARG...]  is a child process of a probe
//
// A request to serve is a line "NAME DIRECTORY", and the answer is a line "= RESULT". Before it answers, a shared probe
// can print "? ACTION". The test then has the peer do that in the same directory, and sends back the result as a line.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// A probe runs in an empty working directory. It panics if a step fails that is not the subject of its result.
type probe func() string

var groups = map[string]map[string]probe{
	"file":   fileProbes,
	"shared": sharedProbes,
	"system": merge(processProbes, signalProbes, userProbes, terminalProbes, socketProbes, limitProbes, procProbes),
}

var requests = bufio.NewScanner(os.Stdin)

func main() {
	switch os.Args[1] {
	case "list":
		fmt.Println(strings.Join(slices.Sorted(maps.Keys(groups[os.Args[2]])), "\n"))
	case "serve":
		serve()
	case "child":
		fmt.Print(run(children[os.Args[2]]))
	}
}

// reserveThreads leaves Go's runtime with idle threads. It would crash if it needed a new one while a probe's child has
// used up the container's pids limit.
func reserveThreads(count int) {
	var locked, done sync.WaitGroup
	locked.Add(count)
	for range count {
		done.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	done.Wait()
}

func serve() {
	runtime.GOMAXPROCS(2)
	reserveThreads(10)
	all := merge(groups["file"], groups["shared"], groups["system"], peerActions)
	for requests.Scan() {
		name, dir, _ := strings.Cut(requests.Text(), " ")
		result := run(func() string {
			check(os.MkdirAll(dir, 0o755))
			check(os.Chdir(dir))
			return all[name]()
		})
		fmt.Println("=", strings.ReplaceAll(strings.TrimSpace(result), "\n", "; "))
	}
}

func run(p probe) (result string) {
	defer func() {
		if reason := recover(); reason != nil {
			result = fmt.Sprint("failed: ", reason)
		}
	}()
	return p()
}

func merge(tables ...map[string]probe) map[string]probe {
	all := map[string]probe{}
	for _, table := range tables {
		maps.Copy(all, table)
	}
	return all
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// outcome returns "ok", or the name of the error.
func outcome(err error) string {
	if err == nil {
		return "ok"
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return unix.ErrnoName(errno)
	}
	return err.Error()
}

// outcomeOf is outcome for a call that also returns a value.
func outcomeOf[T any](_ T, err error) string { return outcome(err) }

func read(path string) string { return string(must(os.ReadFile(path))) }

func write(path, text string) {
	check(os.WriteFile(path, []byte(text), 0o644)) //nolint:gosec // Some probes read it as another user.
}

// create returns a new file that holds text, open for reading and writing.
func create(path, text string) *os.File {
	write(path, text)
	return must(os.OpenFile(path, os.O_RDWR, 0))
}

func fd(f *os.File) int { return int(f.Fd()) }

func stat(path string) (s unix.Stat_t) {
	check(unix.Lstat(path, &s))
	return s
}

// receive returns what one read(2) returns.
func receive(fd int) string {
	data := make([]byte, 4096)
	return string(data[:must(retry(func() (int, error) { return unix.Read(fd, data) }))])
}

// retry repeats a call that a signal interrupted. Go's runtime sends itself signals.
func retry(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
