// Package runner is the program bulkhead-wasm, which runs one WASI preview 1 module with wazero.
//
// It mounts the container's files as root, enters a jail, and only then parses the module. So a module that exploits
// the compiler or the engine is still confined to its own files.
package runner

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/jail"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs"
)

type shimConn = ipc.Conn[protocol.Config, protocol.Report]

// Main runs the program, and returns the module's exit status. The shim must start it in namespaces of its own.
func Main() int {
	if !jail.InOwnNamespaces() {
		printError(ipc.ErrNoConfig)
		return 2
	}
	// Garbage collection would only slow down a start that takes a few milliseconds.
	debug.SetGCPercent(400)

	shim := protocol.Runner.Connect()
	config, err := shim.ReadConfig()
	if errors.Is(err, ipc.ErrNoConfig) {
		return 1 // The shim has died, and stderr belongs to the container.
	}
	if err != nil {
		shim.Fail(err)
		return 1
	}
	m, err := load(config, shim)
	if err != nil {
		shim.Fail(err)
		return 1
	}
	debug.SetGCPercent(100)

	if err := shim.Report(protocol.Report{Compiled: m.newlyCompiled}); err != nil {
		return 1
	}
	if err := shim.AwaitProceed(); err != nil {
		return 1
	}

	if err := shim.Close(); err != nil {
		printError(err)
		return 1
	}
	if err := enterContainer(config.Process); err != nil {
		printError(err)
		return 1
	}
	if config.Module == "" {
		pause()
	}
	return m.run(config.Process)
}

func printError(err error) {
	fmt.Fprintf(os.Stderr, "%s: %v\n", protocol.Runner.Program, err)
}

// pause stands in for a pod's pause container, and never returns.
func pause() {
	for {
		time.Sleep(time.Hour)
	}
}

// load mounts the container's files, reports the module's digest, enters the jail, and compiles the module.
// For a pause container it returns an empty module.
func load(config *protocol.Config, shim *shimConn) (*module, error) {
	file, err := rootfs.Mount(config.Files, config.Process.Cwd, config.Module)
	if err != nil {
		return nil, err
	}

	var binary []byte
	var digest, cacheEntry string
	if config.Module != "" {
		binary, err = rootfs.ReadProgram(file)
		_ = file.Close()
		if err != nil {
			return nil, err
		}
		sum := sha256.Sum256(binary)
		digest = hex.EncodeToString(sum[:])
		cacheEntry = filepath.Join(config.Cache, digest)
	}
	if err := shim.Report(protocol.Report{Digest: digest}); err != nil {
		return nil, err
	}

	if err := enterJail(config, cacheEntry); err != nil {
		return nil, fmt.Errorf("enter the jail: %w", err)
	}
	if config.Module == "" {
		return &module{}, nil
	}
	m, err := compile(binary)
	if err != nil {
		return nil, fmt.Errorf("%s is not a WASI preview 1 command: %w", config.Module, err)
	}
	return m, nil
}
