package policy

import (
	"bytes"
	"cmp"
	"path"
	"slices"
	"strings"
)

// programFormat is a kind of program that Linux cannot run by itself.
type programFormat struct {
	// noun is what a message calls a program of this format.
	noun string
	// mismatch finishes a sentence about a program that is not of this format.
	mismatch string
	// servedBy reports whether a backend declares this format.
	servedBy func(Capabilities) bool
}

var (
	moduleFormat = &programFormat{
		noun:     "WebAssembly module",
		mismatch: "is not a WASI preview 1 module; build it as one",
		servedBy: func(c Capabilities) bool { return c.WasmModules },
	}
	componentFormat = &programFormat{
		noun:     "WebAssembly component",
		mismatch: "is not a WASI 0.2 component; build it as one",
		servedBy: func(c Capabilities) bool { return c.WasmComponents },
	}
	scriptFormat = &programFormat{
		noun:     "script",
		mismatch: "is not a JavaScript or TypeScript file with no #! line; make such a file the entrypoint",
		servedBy: func(c Capabilities) bool { return c.Scripts },
	}
	programFormats = []*programFormat{moduleFormat, componentFormat, scriptFormat}
)

// formatServedBy returns the first format that an engine declares.
func formatServedBy(engine Capabilities) *programFormat {
	return programFormats[slices.IndexFunc(programFormats, func(f *programFormat) bool { return f.servedBy(engine) })]
}

// moduleMagic is WebAssembly's magic number, with the version that marks a core module.
const moduleMagic = "\x00asm\x01\x00\x00\x00"

// componentMagic is WebAssembly's magic number, with the version and the layer that mark a component.
const componentMagic = "\x00asm\x0d\x00\x01\x00"

var scriptExtensions = []string{".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx"}

// program is the file that the container's init would run.
type program struct {
	// path is empty if there is no such file.
	path string
	// format is nil for a Linux program.
	format *programFormat
	// executable is whether the file has an execute bit.
	executable bool
	// layer is the digest of the image's Wasm layer, if that is the program.
	layer string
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
			return program{path: file.path, format: a.formatOf(file.path), executable: entry.Mode&0o111 != 0}
		}
	}
	return program{}
}

// formatOf returns the format of a file in the container, or nil if the file is left to Linux.
func (a *admission) formatOf(file string) *programFormat {
	mount, inner := a.files.layerOf(file)
	header := a.host.Header(mount, inner)
	if header == nil {
		// A host may answer only Module.
		if a.host.Module(mount, inner) {
			return moduleFormat
		}
		return nil
	}

	if format := wasmFormat(header); format != nil {
		return format
	}
	isLinuxProgram := bytes.HasPrefix(header, []byte("\x7fELF")) || bytes.HasPrefix(header, []byte("#!"))
	if !isLinuxProgram && slices.Contains(scriptExtensions, path.Ext(file)) {
		return scriptFormat
	}
	return nil
}

// wasmFormat returns the format of a module or a component that starts with header, or nil for anything else.
func wasmFormat(header []byte) *programFormat {
	switch {
	case bytes.HasPrefix(header, []byte(moduleMagic)):
		return moduleFormat
	case bytes.HasPrefix(header, []byte(componentMagic)):
		return componentFormat
	}
	return nil
}

// programName returns the program's resolved path, or the name that the spec gives if there is no such file.
func (a *admission) programName() string { return cmp.Or(a.program.path, a.process.Args[0]) }

// unsupportedProgram says why the backend cannot run a program of this format, or returns "" if it can.
// onlyCandidate is whether there is no other backend to try.
func (a *admission) unsupportedProgram(c candidate, onlyCandidate bool) string {
	if !c.LinuxPrograms && !c.isEngine() {
		return "it runs neither Linux programs nor WebAssembly modules; use another backend"
	}

	if format := a.program.format; format != nil {
		if format.servedBy(c.Capabilities) || a.mayRunUndeclaredFormat(c) {
			return ""
		}
		reason := "it cannot run the " + format.noun + " " + a.program.path
		if fix := a.formatFix(format); fix != "" {
			reason += "; " + fix
		}
		return reason
	}

	if c.LinuxPrograms {
		return ""
	}
	// An engine stands in for a pod's pause program, and reports a missing program by itself.
	if onlyCandidate && (a.isPause() || a.program.path == "") {
		return ""
	}
	if a.isPause() {
		return "a pod has one backend, which is chosen before its containers are known; set " +
			AnnotationBackend + "=" + c.Name + " on the pod"
	}
	return a.programName() + " " + formatServedBy(c.Capabilities).mismatch + ", or use gvisor or firecracker"
}

// mayRunUndeclaredFormat reports whether a backend for Linux programs is left to try a script or a component.
func (a *admission) mayRunUndeclaredFormat(c candidate) bool {
	format := a.program.format
	if !c.LinuxPrograms || format == moduleFormat {
		return false
	}
	// Another shim refuses by itself what it cannot run, and the host may have a binfmt_misc handler for an executable file.
	mayRun := c.WasmModules || c.Isolation == IsolationContainer && a.program.executable
	servesIt := func(name string) bool { return format.servedBy(a.policy.backends[name].Capabilities) }
	return mayRun && !slices.ContainsFunc(a.candidateNames(), servesIt)
}

// formatFix says how to get a program to the backend for its format. It returns "" if that has been passed over, with a
// fix of its own.
func (a *admission) formatFix(format *programFormat) string {
	servesIt := func(d Declaration) bool { return format.servedBy(d.Capabilities) }
	declared := builtinBackends[slices.IndexFunc(builtinBackends, servesIt)]
	backend := declared.Name
	if slices.ContainsFunc(a.decision.PassedOver, func(p PassedOver) bool { return p.Backend == backend }) {
		return ""
	}
	if a.floors.isolation > declared.Isolation {
		return "start it with an interpreter that is in the image, since its traits need more isolation than " + backend + " has"
	}

	var steps []string
	if !slices.Contains(a.profile.Backends, backend) && format != moduleFormat {
		steps = append(steps, "put "+backend+" first in the backends of profile "+a.profile.Name)
	}
	if a.Pod != nil {
		steps = append(steps, "set "+AnnotationBackend+"="+backend+" on the pod")
	}
	if len(steps) == 0 {
		return "use " + backend
	}
	return strings.Join(steps, ", and ")
}
