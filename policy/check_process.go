package policy

import (
	"cmp"
	"path"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

const (
	maxSearchPath = 256
	// maxInterpreters is the kernel's limit on scripts that name scripts.
	maxInterpreters = 5
)

// While a runtime sets a process up, /proc/self is the runtime: its
// descriptors are folders of the node, and its exe is the node's runc.

func (a *admission) checkCwd() {
	switch cwd := a.files.resolve(a.process.Cwd); {
	case cwd.magic():
		a.refuse("process.cwd", "the working directory %s reaches %s, which can lead out to the node; use a folder of the image", a.process.Cwd, cwd.path)
	case cwd.err != nil:
		a.refuse("path.unresolved", "the working directory %s cannot be resolved (%v); mend the symlinks on the way to it", a.process.Cwd, cwd.err)
	}
}

// checkProgram tries every folder of PATH, because which of them the runtime
// stops at depends on the user's rights. A program that is missing is the
// runtime's to report, since clients know its words for that.
func (a *admission) checkProgram() {
	name := a.process.Args[0]
	for _, candidate := range programPaths(a.process) {
		switch program := a.followScripts(candidate); {
		case program.magic():
			a.refuse("process.program", "the program %s reaches %s, which can be the node's runtime; run a file of the image", name, program.path)
			return
		case program.err != nil:
			a.refuse("path.unresolved", "the program %s cannot be resolved (%v); mend the symlinks on the way to it", name, program.err)
			return
		}
	}
}

// followScripts returns the file that the kernel would load in order to run name.
func (a *admission) followScripts(name string) resolution {
	program := a.fromCwd(name)
	for range maxInterpreters {
		if program.err != nil {
			break
		}
		interpreter := a.files.interpreter(program.path)
		if interpreter == "" {
			break
		}
		program = a.fromCwd(interpreter)
	}
	return program
}

func (a *admission) fromCwd(name string) resolution {
	if !path.IsAbs(name) {
		name = a.process.Cwd + "/" + name
	}
	return a.files.resolve(name)
}

// programPaths returns where a runtime looks for the process's program.
func programPaths(p *specs.Process) []string {
	name := p.Args[0]
	if strings.Contains(name, "/") {
		return []string{name}
	}
	return mapped(strings.Split(searchPath(p), ":"), func(dir string) string { return cmp.Or(dir, ".") + "/" + name })
}

func searchPath(p *specs.Process) (dirs string) {
	for _, env := range p.Env {
		if value, ok := strings.CutPrefix(env, "PATH="); ok {
			dirs = value
		}
	}
	return dirs
}
