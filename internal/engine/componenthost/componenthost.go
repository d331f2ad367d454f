// Package componenthost is the program bulkhead-component, which compiles or runs one WASI 0.2 command with wasmtime.
//
// It has no privileges of its own: bulkhead-engine has put it in a jail before it starts.
package componenthost

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/engine/wasmtime"
)

// trapStatus is the exit status of a component that traps. It is that of a native program that calls abort.
const trapStatus = 128 + int(syscall.SIGABRT)

// These start the names of interfaces, which end in a version such as 0.2.6.
const (
	runInterface     = "wasi:cli/run@0.2."
	handlerInterface = "wasi:http/outgoing-handler@0.2."
)

// providedPackages are those of WASI 0.2 that a component may import from.
var providedPackages = []string{
	"wasi:cli", "wasi:clocks", "wasi:filesystem", "wasi:http", "wasi:io", "wasi:random", "wasi:sockets",
}

// Main runs the program, and returns the component's exit status.
func Main() int {
	runtime.LockOSThread()
	switch {
	case slices.Equal(os.Args[1:], []string{protocol.CompileCommand}):
		if err := compile(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	case slices.Equal(os.Args[1:], []string{protocol.RunCommand}):
		return exitStatus(run())
	default:
		printError(errors.New("the shim runs this program"))
		return 2
	}
}

func printError(err error) {
	fmt.Fprintf(os.Stderr, "%s: %v\n", protocol.ComponentHost, err)
}

func exitStatus(succeeded bool, err error) int {
	if exit, ok := errors.AsType[*wasmtime.ExitError](err); ok {
		return exit.Status
	}
	switch {
	case err != nil:
		printError(err)
		return trapStatus
	case succeeded:
		return 0
	default:
		return 1
	}
}

func compile() error {
	engine, err := wasmtime.Open(protocol.Library)
	if err != nil {
		return err
	}
	binary, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	component, err := engine.Compile(binary)
	if err != nil {
		return fmt.Errorf("it is not a valid component: %w", err)
	}
	if err := checkCommand(component.Imports(), component.Exports()); err != nil {
		return err
	}
	return component.Save(os.Stdout)
}

// checkCommand checks that a component is a WASI 0.2 command, so that Create fails and not the run.
func checkCommand(imports, exports []string) error {
	if findInterface(exports, runInterface) == "" {
		return errors.New("it does not export wasi:cli/run@0.2; build it for the world wasi:cli/command")
	}
	for _, name := range imports {
		packageName, _, _ := strings.Cut(name, "/")
		if !slices.Contains(providedPackages, packageName) || !strings.Contains(name, "@0.2.") {
			return fmt.Errorf("it imports %s, which is not of WASI 0.2; compose it with a component that exports that", name)
		}
	}
	return nil
}

// findInterface returns the first name that starts with prefix, or "".
func findInterface(names []string, prefix string) string {
	for _, name := range names {
		if strings.HasPrefix(name, prefix) {
			return name
		}
	}
	return ""
}

func run() (succeeded bool, err error) {
	var config protocol.Run
	text, err := os.ReadFile(protocol.RunFile)
	if err != nil {
		return false, err
	}
	if err := json.Unmarshal(text, &config); err != nil {
		return false, err
	}
	go exitOnTerminalSignal()

	engine, err := wasmtime.Open(protocol.Library)
	if err != nil {
		return false, err
	}
	component, err := engine.Load(protocol.Code)
	if err != nil {
		return false, err
	}
	names, values := splitEnv(config.Env)
	store, err := engine.NewStore(config.Args, names, values)
	if err != nil {
		return false, err
	}
	if config.Network {
		if err := relayRequests(engine, store, component.Imports(), config.Env); err != nil {
			return false, fmt.Errorf("set up wasi:http: %w", err)
		}
	}

	main, err := store.Instantiate(component, findInterface(component.Exports(), runInterface), "run")
	if err != nil {
		return false, err
	}
	return main.Run()
}

// splitEnv returns each variable once, with the last of its values.
func splitEnv(env []string) (names, values []string) {
	for _, entry := range env {
		name, value, ok := strings.Cut(entry, "=")
		if !ok || name == "" {
			continue
		}
		if i := slices.Index(names, name); i >= 0 {
			values[i] = value
		} else {
			names = append(names, name)
			values = append(values, value)
		}
	}
	return names, values
}

// exitOnTerminalSignal carries out Ctrl-C and the like, which do not come through the shim. The kernel takes no default
// action for the init of a PID namespace.
func exitOnTerminalSignal() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGHUP)
	os.Exit(128 + int((<-signals).(syscall.Signal)))
}
