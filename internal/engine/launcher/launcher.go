// Package launcher is the program bulkhead-engine. It is the init of a container of the backend v8 or component.
//
// It mounts the container's files and the engine's as root, enters a jail, and at Start executes the engine. The engine
// is another program, because Go can change the credentials of all its threads only if it has loaded no C library.
package launcher

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/jail"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs"
)

// shimFD is the socket to the shim.
const shimFD = 3

// Main runs the program, and returns only if it fails. The shim must start it in namespaces of its own.
func Main() int {
	if !jail.InOwnNamespaces() {
		fmt.Fprintf(os.Stderr, "%s: %v\n", protocol.Launcher.Program, ipc.ErrNoConfig)
		return 2
	}
	// Garbage collection would only slow down a start that takes a few milliseconds.
	debug.SetGCPercent(-1)
	if len(os.Args) > 1 {
		fmt.Fprintln(os.Stderr, execCompiler(os.Args[1:]))
		return 1
	}

	unix.CloseOnExec(shimFD)
	shim := protocol.Launcher.Connect()
	config, err := shim.ReadConfig()
	if errors.Is(err, ipc.ErrNoConfig) {
		return 1 // The shim has died, and stderr belongs to the container.
	}
	if err != nil {
		shim.Fail(err)
		return 1
	}
	var ready protocol.Report
	if config.Kind == protocol.Deno && config.Program != "" {
		ready.RaiseFD = notifyOfRaise()
	}
	engine, err := prepare(config)
	if err != nil {
		shim.Fail(err)
		return 1
	}

	if err := shim.Report(ready); err != nil {
		return 1
	}
	if err := shim.AwaitProceed(); err != nil {
		return 1
	}
	if config.Program == "" {
		_ = shim.Close()
		pause()
	}
	shim.Fail(engine.exec())
	return 1
}

// pause stands in for a pod's pause container, and never returns.
func pause() {
	for {
		time.Sleep(time.Hour)
	}
}

// command is an engine's command line and environment, inside the jail.
type command struct {
	args, env []string
}

// exec returns only if it fails.
func (c command) exec() error {
	err := syscall.Exec(c.args[0], c.args, c.env)
	return fmt.Errorf("start the engine: %w", err)
}

// prepare mounts the container's files and the engine's, and enters the jail.
func prepare(config *protocol.Config) (command, error) {
	program, err := rootfs.Mount(withEngineMounts(config), config.Process.Cwd, config.Program)
	if err != nil {
		return command{}, err
	}
	defer program.Close()
	dir := engineDirIn(config.Files.Scratch)
	if err := os.Mkdir(string(dir), 0o755); err != nil {
		return command{}, err
	}

	var engine command
	switch {
	case config.Program == "":
	case config.Kind == protocol.Deno:
		engine, err = prepareDeno(config, dir)
	case config.Kind == protocol.Wasmtime:
		engine, err = prepareComponent(config, dir, program)
	default:
		err = fmt.Errorf("there is no engine %s", config.Kind)
	}
	if err != nil {
		return command{}, err
	}
	if err := enterContainer(config, dir); err != nil {
		return command{}, fmt.Errorf("enter the jail: %w", err)
	}
	return engine, nil
}
