// Package runner is bulkhead-wasm. It builds the container's files while it is
// root, gives everything up, and only then parses the module.
package runner

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/orders"
)

// Main returns the module's exit status. It must be started in namespaces of its own.
func Main() int {
	if os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, "bulkhead-wasm: the shim runs this program")
		return 2
	}
	// A collection would only slow down a start that is over in milliseconds.
	debug.SetGCPercent(400)
	shim := os.NewFile(orders.FD, "shim")
	reports := json.NewEncoder(shim)
	var o orders.Orders
	if json.NewDecoder(shim).Decode(&o) != nil {
		return 1
	}
	m, err := load(&o, reports)
	if err != nil {
		_ = reports.Encode(orders.Report{Error: err.Error()})
		return 1
	}
	debug.SetGCPercent(100)
	if reports.Encode(orders.Report{Compiled: m.compiled}) != nil {
		return 1
	}
	if _, err := shim.Read(make([]byte, 1)); err != nil {
		return 1
	}
	if err := errors.Join(shim.Close(), seal(o.Process)); err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-wasm:", err)
		return 1
	}
	for o.Module == "" {
		time.Sleep(time.Hour) // as a pod's pause container does
	}
	return m.run(o.Process)
}

func load(o *orders.Orders, reports *json.Encoder) (*module, error) {
	code, err := assemble(o)
	if err != nil {
		return nil, err
	}
	var digest, cached string
	if o.Module != "" {
		sum := sha256.Sum256(code)
		digest = hex.EncodeToString(sum[:])
		cached = filepath.Join(o.Cache, digest)
	}
	if err := reports.Encode(orders.Report{Digest: digest}); err != nil {
		return nil, err
	}
	if err := enterJail(o.Scratch, cached); err != nil {
		return nil, fmt.Errorf("enter the jail: %w", err)
	}
	if err := dropPrivileges(o.Process); err != nil {
		return nil, fmt.Errorf("drop privileges: %w", err)
	}
	if o.Module == "" {
		return &module{}, nil
	}
	m, err := compile(code)
	if err != nil {
		return nil, fmt.Errorf("%s is not a WASI preview 1 command: %w", o.Module, err)
	}
	return m, nil
}
