package policy

import "cmp"

// program is the file that the container's init would run.
type program struct {
	// path is empty if there is no such file.
	path string
	// isModule is whether the file is a WebAssembly module.
	isModule bool
}

func (a *admission) findProgram() program {
	// An image of a module names it relative to the working directory, and often sets no PATH.
	names := append(programPaths(a.process), a.process.Args[0])
	for _, name := range names {
		file := a.fromCwd(name)
		if file.err != nil {
			continue
		}
		entry, _, err := a.files.entry(file.path)
		if err == nil && entry.Mode.IsRegular() {
			mount, inner := a.files.layerOf(file.path)
			return program{path: file.path, isModule: a.host.Module(mount, inner)}
		}
	}
	return program{}
}

// programName returns the program's resolved path, or the name that the spec gives if there is no such file.
func (a *admission) programName() string { return cmp.Or(a.program.path, a.process.Args[0]) }

// unsupportedProgram says why the backend cannot run a program of this format, or returns "" if it can.
// onlyCandidate is whether there is no other backend to try.
func (a *admission) unsupportedProgram(c candidate, onlyCandidate bool) string {
	if !c.LinuxPrograms && !c.WasmModules {
		return "it runs neither Linux programs nor WebAssembly modules; use another backend"
	}

	if a.program.isModule {
		if c.WasmModules {
			return ""
		}
		fix := "use wasm"
		if a.Pod != nil {
			fix = "set " + AnnotationBackend + "=wasm on the pod"
		}
		return "it cannot run the WebAssembly module " + a.program.path + "; " + fix
	}

	if c.LinuxPrograms {
		return ""
	}
	// A WebAssembly runtime stands in for a pod's pause program, and reports a missing module by itself.
	if onlyCandidate && (a.isPause() || a.program.path == "") {
		return ""
	}
	return a.programName() + " is not a WASI preview 1 module; build it as one, or use gvisor or firecracker"
}

// finishModule completes a decision for a WebAssembly runtime. WASI preview 1 cannot open a socket.
func (a *admission) finishModule() {
	a.decision.Egress = EgressNone
	a.decision.Network = moduleNetwork(a.decision.Network.Secrets)
	if !a.isPause() {
		a.decision.Module = a.programName()
	}
}
