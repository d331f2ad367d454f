// Package cmd_test checks the rules that hold for the commands as a whole.
package cmd_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	moduleRoot = ".."
	modulePath = "github.com/bulkhead-runtime/bulkhead"
)

// heavyPackages must stay out of the front, which runs at every container start, and out of the resident, which stays
// in memory for as long as its sandbox. Each entry also covers the packages below it.
var heavyPackages = []string{
	// ttrpc needs gRPC's status codes, so only the transport is listed. Both the server and the client import it.
	"google.golang.org/grpc/internal/transport",
	"net/http",
	"github.com/prometheus",
	"github.com/spf13/cobra",
	"text/template",

	// The engines run in helper processes.
	"github.com/tetratelabs/wazero",
	"github.com/firecracker-microvm/firecracker-go-sdk",
	"github.com/hanwen/go-fuse",
	"github.com/google/nftables",
	"github.com/miekg/dns",
	"gvisor.dev/gvisor/pkg/tcpip",
	modulePath + "/backends/firecracker/files",
	modulePath + "/backends/firecracker/vmm",
	modulePath + "/backends/wasm/runner",
	"github.com/ebitengine/purego",
	modulePath + "/internal/engine/launcher",
	modulePath + "/internal/network/gateway",
}

func isHeavy(importPath string) bool {
	return slices.ContainsFunc(heavyPackages, func(heavy string) bool { return isWithin(importPath, heavy) })
}

// isWithin reports whether a package is parent, or is below it.
func isWithin(importPath, parent string) bool {
	return importPath == parent || strings.HasPrefix(importPath, parent+"/")
}

// importGraph returns the imports of the given packages and of all their dependencies, with the build tags of a release.
func importGraph(t *testing.T, pattern string) map[string][]string {
	t.Helper()
	// The test cache does not see the files that a child process reads. A stat here makes it notice an edit.
	for _, path := range append(sourceFiles(t), "go.mod") {
		_, err := os.Stat(filepath.Join(moduleRoot, path))
		require.NoError(t, err)
	}

	const format = `{{.ImportPath}} {{join .Imports " "}}`
	var stderr strings.Builder
	list := exec.CommandContext(t.Context(), "go", "list", "-e", "-deps", "-tags=no_grpc", "-f", format, pattern)
	list.Env = append(os.Environ(), "CGO_ENABLED=0")
	list.Stderr = &stderr
	output, err := list.Output()
	require.NoError(t, err, stderr.String())

	graph := map[string][]string{}
	for line := range strings.Lines(string(output)) {
		paths := strings.Fields(line)
		graph[paths[0]] = paths[1:]
	}
	require.Contains(t, graph, "runtime", "%s matches no package", pattern)
	return graph
}

// heavyImports returns each import by which a command reaches a heavy package.
func heavyImports(t *testing.T, command string) []string {
	t.Helper()
	var found []string
	for importer, imports := range importGraph(t, "./"+command) {
		for _, imported := range imports {
			if isHeavy(imported) && !isHeavy(importer) {
				found = append(found, importer+" imports "+imported)
			}
		}
	}
	return found
}

func TestTheFrontAndTheResidentImportNoHeavyPackage(t *testing.T) {
	assert.Empty(t, heavyImports(t, "containerd-shim-bulkhead-v1"))
	assert.Empty(t, heavyImports(t, "bulkhead-resident"))
	assert.NotEmpty(t, heavyImports(t, "bulkhead-wasm"), "the check must find the engine in a command that has one")
}

func TestTheFrontImportsNoNetworkStackOrProtobufRuntime(t *testing.T) {
	graph := importGraph(t, "./containerd-shim-bulkhead-v1")
	for _, path := range []string{
		"net", "google.golang.org/protobuf/proto", "github.com/sirupsen/logrus", modulePath + "/policy",
	} {
		assert.NotContains(t, graph, path)
	}
}

// backendDirs returns the directory of each backend, relative to the module's root.
func backendDirs(t *testing.T) []string {
	t.Helper()
	entries, err := os.ReadDir(filepath.Join(moduleRoot, "backends"))
	require.NoError(t, err)

	var dirs []string
	for _, entry := range entries {
		if entry.IsDir() && entry.Name() != "internal" && entry.Name() != "egress" {
			dirs = append(dirs, "backends/"+entry.Name())
		}
	}
	require.Contains(t, dirs, "backends/runc")
	return dirs
}

func TestImportsGoOneWay(t *testing.T) {
	concreteBackends := backendDirs(t)
	forbidden := map[string][]string{
		"policy":   {"backends", "shim", "internal"},
		"internal": append([]string{"shim"}, concreteBackends...),
		"shim":     concreteBackends,
		// A backend can still import its own packages.
		"backends": append([]string{"shim"}, concreteBackends...),
	}

	for importer, imports := range importGraph(t, modulePath+"/...") {
		for layer, others := range forbidden {
			if !isWithin(importer, modulePath+"/"+layer) {
				continue
			}
			for _, other := range others {
				other = modulePath + "/" + other
				importsOther := slices.ContainsFunc(imports, func(path string) bool { return isWithin(path, other) })
				assert.False(t, importsOther && !isWithin(importer, other), "%s imports %s", importer, other)
			}
		}
	}
}

func TestThePolicyMakesNoSystemCalls(t *testing.T) {
	for importer, imports := range importGraph(t, modulePath+"/policy") {
		if !isWithin(importer, modulePath+"/policy") {
			continue
		}
		for _, path := range []string{"os", "syscall", "net", "golang.org/x/sys/unix"} {
			assert.NotContains(t, imports, path, importer)
		}
	}
}

// An init function runs in every program that imports its package, before main can pass in any dependency.
func TestNoPackageHasAnInitFunction(t *testing.T) {
	allowed := []string{
		// libcontainer's re-exec entry point must run on the main thread, which Go guarantees only to init functions.
		"backends/firecracker/agent/main.go",
		// Its purpose is to run while the other packages are initialised. Only the resident can import it.
		"shim/resident/internal/headstart/headstart.go",
	}

	var found []string
	for _, path := range sourceFiles(t) {
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(moduleRoot, path), nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		if slices.ContainsFunc(file.Decls, isInitFunction) {
			found = append(found, path)
		}
	}
	assert.Equal(t, allowed, found)
}

func isInitFunction(decl ast.Decl) bool {
	function, ok := decl.(*ast.FuncDecl)
	return ok && function.Recv == nil && function.Name.Name == "init"
}

// sourceFiles returns the module's Go files other than tests, for every platform, relative to the module's root.
func sourceFiles(t *testing.T) []string {
	t.Helper()
	root := os.DirFS(moduleRoot)
	var paths []string
	err := fs.WalkDir(root, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == "." {
			return err
		}
		if entry.IsDir() && isOutsideModule(root, path) {
			return fs.SkipDir
		}
		if strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") {
			paths = append(paths, path)
		}
		return nil
	})
	require.NoError(t, err)
	return paths
}

// isOutsideModule reports whether a directory holds build output or another module, or is one that Go ignores.
func isOutsideModule(root fs.FS, dir string) bool {
	name := filepath.Base(dir)
	if dir == "bin" || name == "testdata" || strings.HasPrefix(name, ".") || strings.HasPrefix(name, "_") {
		return true
	}
	_, err := fs.Stat(root, dir+"/go.mod")
	return err == nil
}
