package ipc

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
)

// ErrNoConfig means that the connection ended before a config came: the shim has died, or a user ran the helper.
var ErrNoConfig = errors.New("the shim runs this program")

// Conn is a helper's connection to the shim. Report and Fail are safe for concurrent use.
type Conn[Config, Report any] struct {
	protocol Protocol[Config, Report]
	input    *os.File
	reader   *bufio.Reader
	// output is nil with the Stdin transport.
	output *os.File
}

// Connect returns the connection that the calling helper has inherited from the shim. Call it once.
func (p Protocol[Config, Report]) Connect() *Conn[Config, Report] {
	c := &Conn[Config, Report]{protocol: p}
	switch p.Transport {
	case Stdio:
		c.input = os.Stdin
		c.output = os.Stdout
	case Stdin:
		c.input = os.Stdin
	case Socket:
		c.input = os.NewFile(socketFD, "shim")
		c.output = c.input
	}
	c.reader = bufio.NewReader(c.input)
	return c
}

// ReadConfig waits for the config. A helper must change nothing until it has returned without an error.
func (c *Conn[Config, Report]) ReadConfig() (*Config, error) {
	line, err := c.reader.ReadBytes('\n')
	if len(line) == 0 {
		return nil, ErrNoConfig
	}
	// The first release ends some configs by closing the pipe, without a newline.
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("read the config: %w", err)
	}
	return c.protocol.DecodeConfig(line)
}

// Report sends a report to the shim. It fails with the Stdin transport.
func (c *Conn[Config, Report]) Report(report Report) error {
	// Encode makes a single Write, and os.File serializes those.
	return json.NewEncoder(c.output).Encode(report)
}

// Fail tells the shim why the helper is about to exit. Where that cannot be sent as a report, or no shim is there to
// read one, Fail prints it to stderr.
func (c *Conn[Config, Report]) Fail(cause error) {
	if c.output != nil && !errors.Is(cause, ErrNoConfig) {
		err := json.NewEncoder(c.output).Encode(Failure{Error: cause.Error()})
		if err == nil {
			return
		}
	}
	fmt.Fprintf(os.Stderr, "%s: %v\n", c.protocol.Program, cause)
}

// AwaitProceed blocks until the shim calls Proceed. It fails if the shim closes the connection or dies first.
// The transport must be Socket.
func (c *Conn[Config, Report]) AwaitProceed() error {
	_, err := c.reader.ReadByte()
	return err
}

// Close closes the descriptor that the config came on. With the Socket transport that also ends the reports.
func (c *Conn[Config, Report]) Close() error {
	return c.input.Close()
}
