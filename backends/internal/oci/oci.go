// Package oci is what the backends that call an OCI runtime's program have in
// common: finding it, giving it a spec and stdio, and reading its errors.
package oci

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	gorunc "github.com/containerd/go-runc"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func init() {
	// The reaper collects every child, so go-runc must ask it for their status.
	gorunc.Monitor = reaper.Default
}

// Find returns the backend's program, or else says how to install it.
func Find(settings policy.Backend, name, install string) (program, problem string) {
	if settings.Path != "" {
		if _, err := exec.LookPath(settings.Path); err != nil {
			return "", fmt.Sprintf("%s is not a program; correct backends.%s.path in the policy, or %s", settings.Path, settings.Name, install)
		}
		return settings.Path, ""
	}
	program, err := exec.LookPath(name)
	if self, selfErr := os.Executable(); err != nil && selfErr == nil && settings.Name == policy.GVisor {
		// bulkhead's packages bring a runsc, which stays out of the way of the node's own.
		program, err = exec.LookPath(filepath.Join(filepath.Dir(self), "..", "lib", "bulkhead", name))
	}
	if err != nil {
		return "", fmt.Sprintf("%s is not on containerd's PATH; %s", name, install)
	}
	return program, ""
}

// WriteSpec replaces the bundle's config.json. The runtime thus reads the spec
// as it was checked, and not the client's bytes through a parser of its own.
func WriteSpec(bundle string, spec *specs.Spec) error {
	data, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(bundle, "config.json"), data, 0o600)
}

// Log is the file in which a runtime reports errors, as lines of JSON.
type Log string

// ScratchLog returns a new Log in the bundle, for a call that may run beside others.
func ScratchLog(bundle string) (Log, error) {
	dir, err := os.MkdirTemp(bundle, "exec-")
	return Log(filepath.Join(dir, "log.json")), err
}

// Sibling returns the path of another file in the log's folder.
func (l Log) Sibling(name string) string { return filepath.Join(filepath.Dir(string(l)), name) }

// RemoveScratch removes what ScratchLog made.
func (l Log) RemoveScratch() { _ = os.RemoveAll(filepath.Dir(string(l))) }

// LastError returns the last error in the log, or nothing.
func (l Log) LastError() (message string) {
	f, err := os.Open(string(l))
	if err != nil {
		return ""
	}
	defer f.Close()
	for lines := bufio.NewScanner(f); lines.Scan(); {
		var entry struct{ Level, Msg string }
		if json.Unmarshal(lines.Bytes(), &entry) == nil && (entry.Level == "error" || entry.Level == "fatal") {
			message = strings.TrimSpace(entry.Msg)
		}
	}
	return message
}

// Explain replaces a bare exit status with the runtime's own words. Clients
// match on this wording to choose their exit codes.
func (l Log) Explain(verb string, err error) error {
	if err == nil {
		return nil
	}
	if message := l.LastError(); message != "" {
		err = errors.New(message)
	}
	return fmt.Errorf("OCI runtime %s failed: %w", verb, err)
}
