package gvisor

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"time"
)

// goFailed is the status that a Go program exits with after a panic or a fatal error.
const goFailed = 2

// failed reports whether a sandbox's exit status may be gVisor's own, and not its workload's.
func failed(status int) bool { return status == goFailed || status == runscFailed }

// panicLog is where the sandbox's Go runtime writes when it crashes.
func panicLog(bundle string) string { return filepath.Join(bundle, "gvisor-panic.log") }

// findReason waits for the sandbox to end, and says why it did, unless that was its workload's or a signal's doing.
func (s *sandbox) findReason(bundle string) string {
	defer s.pids.Close()
	switch exit := s.Wait(); {
	case !failed(exit.Status):
		return ""
	case s.pids.Reached():
		// gVisor needs host threads for the workload's processes, and panics when it gets none.
		return "pids limit reached"
	case hasStackTrace(panicLog(bundle)):
		return "gVisor crashed"
	}
	return ""
}

func hasStackTrace(path string) bool {
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	start, _ := io.ReadAll(io.LimitReader(f, 64<<10))
	return bytes.Contains(start, []byte("\ngoroutine "))
}

// probe stands in for signal 0, which runsc kill does not take. done is closed when init has ended.
func (c *container) probe(ctx context.Context, done <-chan struct{}) error {
	state, err := c.runsc.State(ctx, c.inst.ID)
	if err != nil {
		return doneOr(err, done)
	}
	if state.Status == "stopped" {
		return os.ErrProcessDone
	}
	return nil
}

// doneOr explains a failed call by an exit, if one follows: runsc fails on a process that has just ended,
// before the exit gets here.
func doneOr(err error, done <-chan struct{}) error {
	select {
	case <-done:
		return os.ErrProcessDone
	case <-time.After(exitLag):
		return err
	}
}
