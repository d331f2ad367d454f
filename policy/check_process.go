package policy

import (
	"cmp"
	"path"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

const (
	// maxSearchPath bounds the directories in PATH.
	maxSearchPath = 256
	// maxInterpreters is the kernel's limit on scripts that name scripts.
	maxInterpreters = 5
)

// While a runtime sets a process up, /proc/self is the runtime. Its magic links lead out of the container: those in fd
// to directories of the host (CVE-2024-21626), and exe to the host's runc (CVE-2019-5736).

func (a *admission) checkCwd() {
	cwd := a.files.resolve(a.process.Cwd)
	switch {
	case cwd.isMagicLink():
		a.refuse("process.cwd", "the working directory %s reaches %s, which can lead out to the host; "+
			"use a directory of the image", a.process.Cwd, cwd.path)
	case cwd.err != nil:
		a.refuse("path.unresolved", "the working directory %s cannot be resolved (%v); fix the symlinks on the way to it",
			a.process.Cwd, cwd.err)
	}
}

// checkProgram tries every directory of PATH, because the one that the runtime stops at depends on the user's
// permissions. It leaves a missing program for the runtime to report, since clients match the runtime's error text.
func (a *admission) checkProgram() {
	name := a.process.Args[0]
	for _, candidate := range programPaths(a.process) {
		program := a.followScripts(candidate)
		switch {
		case program.isMagicLink():
			a.refuse("process.program", "the program %s reaches %s, which can be the host's runtime; "+
				"run a file of the image", name, program.path)
			return
		case program.err != nil:
			a.refuse("path.unresolved", "the program %s cannot be resolved (%v); fix the symlinks on the way to it",
				name, program.err)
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

// fromCwd resolves name, which may be relative to the process's working directory.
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
	return mapStrings(strings.Split(searchPath(p), ":"), func(dir string) string { return cmp.Or(dir, ".") + "/" + name })
}

// searchPath returns the process's PATH. The last assignment wins.
func searchPath(p *specs.Process) (dirs string) {
	for _, env := range p.Env {
		if value, ok := strings.CutPrefix(env, "PATH="); ok {
			dirs = value
		}
	}
	return dirs
}
