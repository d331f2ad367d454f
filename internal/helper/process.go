package helper

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
)

// Process is a running helper, together with the shim's connection to it. Only one goroutine at a time may read
// reports. Close is safe to call at any time.
type Process[Config, Report any] struct {
	*child.Process
	protocol ipc.Protocol[Config, Report]
	conn     ends
	lines    *bufio.Scanner
}

func newProcess[Config, Report any](
	started *child.Process, protocol ipc.Protocol[Config, Report], conn ends,
) *Process[Config, Report] {
	lines := bufio.NewScanner(conn.reports)
	lines.Buffer(nil, cmp.Or(protocol.MaxReportSize, ipc.DefaultMaxReportSize))
	return &Process[Config, Report]{Process: started, protocol: protocol, conn: conn, lines: lines}
}

// NoAnswerError means that a helper sent no valid report: it exited, sent something else, or took too long.
type NoAnswerError struct {
	Program string
	// Err is the cause. It is the context's error if that was cancelled.
	Err error
}

func (e *NoAnswerError) Error() string { return e.Program + " did not answer: " + e.Err.Error() }

func (e *NoAnswerError) Unwrap() error { return e.Err }

// Configure sends the helper its config, which lets it act. It may be called once. Unless the transport is
// [ipc.Socket], it then closes the helper's stdin, even if it failed.
func (p *Process[Config, Report]) Configure(ctx context.Context, config *Config) error {
	if p.protocol.Transport != ipc.Socket {
		defer p.conn.config.Close()
	}
	message, err := p.protocol.EncodeConfig(config)
	if err != nil {
		return err
	}
	err = interruptible(ctx, p.conn.config, func() error {
		_, err := p.conn.config.Write(message)
		return err
	})
	if err != nil {
		return fmt.Errorf("configure %s: %w", p.protocol.Program, err)
	}
	return nil
}

// Receive waits for the next report. If the helper reports a failure, the error has exactly the helper's words.
// Every other error is a [*NoAnswerError], after which the connection must not be used again.
func (p *Process[Config, Report]) Receive(ctx context.Context) (Report, error) {
	var report Report
	var failure ipc.Failure
	err := interruptible(ctx, p.conn.reports, func() error {
		if !p.lines.Scan() {
			return cmp.Or(p.lines.Err(), io.EOF)
		}
		if err := json.Unmarshal(p.lines.Bytes(), &failure); err != nil {
			return err
		}
		return json.Unmarshal(p.lines.Bytes(), &report)
	})
	if err != nil {
		return report, &NoAnswerError{Program: p.protocol.Program, Err: err}
	}
	if failure.Error != "" {
		return report, errors.New(failure.Error)
	}
	return report, nil
}

// Reports yields the remaining reports until either side closes the connection, or a report is over the size limit.
// It skips lines that do not decode, such as the last line of a helper that was killed in the middle of a write.
func (p *Process[Config, Report]) Reports() iter.Seq[Report] {
	return func(yield func(Report) bool) {
		for p.lines.Scan() {
			var report Report
			if err := json.Unmarshal(p.lines.Bytes(), &report); err != nil {
				continue
			}
			if !yield(report) {
				return
			}
		}
	}
}

// Proceed wakes a helper that is blocked in [ipc.Conn.AwaitProceed]. The transport must be [ipc.Socket].
func (p *Process[Config, Report]) Proceed() error {
	_, err := p.conn.config.Write([]byte{1})
	return err
}

// Close closes the connection. It does not signal the helper, but one that is waiting for the shim exits.
func (p *Process[Config, Report]) Close() {
	p.conn.close()
}

// interruptible runs transfer, which reads or writes file, and makes it fail once ctx is cancelled.
func interruptible(ctx context.Context, file *os.File, transfer func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = file.SetDeadline(time.Now()) })
	err := transfer()
	cancelled := !stop()
	if cancelled {
		// Even if transfer succeeded, the expired deadline would fail the next use of file.
		return ctx.Err()
	}
	return err
}
