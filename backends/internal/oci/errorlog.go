package oci

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// ErrorLog is the path that a runtime gets as --log. The runtime reports its errors there, as lines of JSON.
type ErrorLog string

// NewTempErrorLog returns an ErrorLog in a new temporary directory of the bundle, for a call that may run concurrently
// with others. The caller must call RemoveTemp.
func NewTempErrorLog(bundle string) (ErrorLog, error) {
	dir, err := os.MkdirTemp(bundle, "exec-")
	if err != nil {
		return "", err
	}
	return ErrorLog(filepath.Join(dir, "log.json")), nil
}

// RemoveTemp removes the directory that NewTempErrorLog made, with everything in it.
func (l ErrorLog) RemoveTemp() { _ = os.RemoveAll(filepath.Dir(string(l))) }

// Sibling returns the path of another file in the log's directory.
func (l ErrorLog) Sibling(name string) string { return filepath.Join(filepath.Dir(string(l)), name) }

// LastError returns the last error message in the log, or "" if there is none.
func (l ErrorLog) LastError() string {
	file, err := os.Open(string(l))
	if err != nil {
		return ""
	}
	defer file.Close()

	var message string
	lines := bufio.NewScanner(file)
	for lines.Scan() {
		var entry struct{ Level, Msg string }
		if err := json.Unmarshal(lines.Bytes(), &entry); err != nil {
			continue
		}
		if entry.Level == "error" || entry.Level == "fatal" {
			message = strings.TrimSpace(entry.Msg)
		}
	}
	return message
}

// Explain replaces err, which holds only the runtime's exit status, with the message that the runtime logged. It
// returns nil if err is nil. Clients match on this wording to choose their own exit codes, so it must not change.
func (l ErrorLog) Explain(verb string, err error) error {
	if err == nil {
		return nil
	}
	if message := l.LastError(); message != "" {
		err = errors.New(message)
	}
	return fmt.Errorf("OCI runtime %s failed: %w", verb, err)
}
