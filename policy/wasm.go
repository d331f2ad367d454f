package policy

import "cmp"

// program is what the container's first process would run.
type program struct {
	// path is empty if there is no such file.
	path   string
	module bool
}

func (a *admission) findProgram() program {
	name := a.process.Args[0]
	// Images of modules name theirs from the working directory, and often have no PATH.
	for _, candidate := range append(programPaths(a.process), name) {
		file := a.fromCwd(candidate)
		if file.err != nil || file.magic() {
			continue
		}
		if entry, _, err := a.files.entry(file.path); err == nil && entry.Mode.IsRegular() {
			mount, inner := a.files.layerOf(file.path)
			return program{file.path, a.host.Module(mount, inner)}
		}
	}
	return program{}
}

func (a *admission) isPause() bool { return a.PodID() != "" && !a.joinsPod() }

// wrongFormat says why a built-in backend cannot run the program. only is whether no other is in the running.
func (a *admission) wrongFormat(b Backend, only bool) string {
	switch p := a.program; {
	case b.Shim != "":
		return ""
	case b.Name != Wasm && p.module && a.Pod != nil:
		return "it cannot run the WebAssembly module " + p.path + "; set " + AnnotationBackend + "=wasm on the pod"
	case b.Name != Wasm && p.module:
		return "it cannot run the WebAssembly module " + p.path + "; use wasm"
	case b.Name != Wasm, p.module, only && (a.isPause() || p.path == ""):
		return ""
	default:
		return cmp.Or(p.path, a.process.Args[0]) + " is not a WASI preview 1 module; build it as one, or use gvisor or firecracker"
	}
}

// finishModule completes a decision for wasm.
func (a *admission) finishModule() {
	a.out.Egress, a.out.Network = EgressNone, Network{Watched: EgressNone}
	if !a.isPause() {
		a.out.Module = cmp.Or(a.program.path, a.process.Args[0])
	}
}

func (a *admission) checkExecModule() {
	if a.out.Backend.Name == Wasm {
		a.refuse("exec.wasm", "%s cannot be started beside a WebAssembly module, which is its container's only process; run it as a container of its own", a.process.Args[0])
	}
}
