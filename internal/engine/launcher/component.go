package launcher

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
)

// hostEnv keeps the threads of Go and of wasmtime's event loop few, however many CPUs the host has.
var hostEnv = []string{"GOMAXPROCS=2", "TOKIO_WORKER_THREADS=2"}

// hostBundles are where distributions keep their root certificates.
var hostBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem",
}

// prepareComponent adds wasmtime and the component's machine code to the engine's directory, and returns the command that
// runs that.
func prepareComponent(config *protocol.Config, dir engineDir, component *os.File) (command, error) {
	args, err := addWasmtime(dir, config.Engine)
	if err != nil {
		return command{}, err
	}
	if err := addCode(config, dir, component, args); err != nil {
		return command{}, err
	}

	process := config.Process
	run := protocol.Run{Args: process.Args, Env: process.Env, Network: config.Network}
	if process.Cwd != "/" {
		// wasmtime's C API cannot set a working directory. Some runtimes emulate one that starts at PWD.
		run.Env = slices.Insert(run.Env, 0, "PWD="+process.Cwd)
	}
	text, err := json.Marshal(run)
	if err != nil {
		return command{}, err
	}
	if err := dir.write(protocol.RunFile, text); err != nil {
		return command{}, err
	}

	if config.Network {
		for _, bundle := range hostBundles {
			// The first that exists is used.
			_ = dir.bind(bundle, protocol.HostRoots)
		}
	}
	return command{args: append(args, protocol.RunCommand), env: hostEnv}, nil
}

// addWasmtime adds the library and the program that loads it, and returns the start of that program's command line.
func addWasmtime(dir engineDir, library string) ([]string, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	if err := dir.bind(library, protocol.Library); err != nil {
		return nil, err
	}
	host := filepath.Join(filepath.Dir(self), protocol.ComponentHost)
	if _, err := os.Stat(host); err != nil {
		return nil, fmt.Errorf("%w; install bulkhead again", err)
	}
	return dir.addProgram(host, filepath.Join(protocol.EngineDir, protocol.ComponentHost), library)
}
