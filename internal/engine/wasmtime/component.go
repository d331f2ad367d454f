package wasmtime

import (
	"errors"
	"io"
	"runtime"

	"github.com/ebitengine/purego"
)

// Engine compiles and loads components.
type Engine struct {
	c      *library
	engine handle
}

// Open loads the library at path.
func Open(path string) (*Engine, error) {
	c, err := openLibrary(path)
	if err != nil {
		return nil, err
	}
	return &Engine{c: c, engine: c.engineNew()}, nil
}

// Component is a compiled component.
type Component struct {
	*Engine
	component handle
}

// Compile compiles a component in the binary format, which must not be empty.
func (e *Engine) Compile(binary []byte) (*Component, error) {
	compiled := &Component{Engine: e}
	return compiled, e.c.check(e.c.componentNew(e.engine, binary, len(binary), &compiled.component))
}

// CompileText compiles a component in the text format.
func (e *Engine) CompileText(text string) (*Component, error) {
	var binary byteVec
	if err := e.c.check(e.c.watToWasm(text, len(text), &binary)); err != nil {
		return nil, err
	}
	defer e.c.byteVecDelete(&binary)
	return e.Compile(binary.bytes())
}

// Load maps a file that Save has written. The file is trusted, since it is machine code.
func (e *Engine) Load(path string) (*Component, error) {
	loaded := &Component{Engine: e}
	return loaded, e.c.check(e.c.componentDeserialize(e.engine, path, &loaded.component))
}

// Save writes the component's machine code.
func (c *Component) Save(output io.Writer) error {
	var code byteVec
	if err := c.c.check(c.c.componentSerialize(c.component, &code)); err != nil {
		return err
	}
	defer c.c.byteVecDelete(&code)
	_, err := output.Write(code.bytes())
	return err
}

// Imports returns the names of the component's imports, such as wasi:io/streams@0.2.0.
func (c *Component) Imports() []string { return c.names(c.c.typeImportNth) }

// Exports returns the names of the component's exports.
func (c *Component) Exports() []string { return c.names(c.c.typeExportNth) }

func (c *Component) names(nth externGetter) []string {
	componentType := c.c.componentType(c.component)
	var names []string
	var name byteVec
	var extern handle
	for nth(componentType, c.engine, len(names), &name.data, &name.size, &extern) {
		names = append(names, string(name.bytes()))
	}
	return names
}

// Store holds instances and what WASI gives them. All its methods, and those of its functions, must be called on one thread.
type Store struct {
	c       *library
	context handle
	linker  handle
}

// NewStore returns a store whose instances get the arguments, the variables, the process's stdio and root directory, and
// wasi:http. They get no socket.
func (e *Engine) NewStore(args, names, values []string) (*Store, error) {
	c := e.c
	var pinner runtime.Pinner
	defer pinner.Unpin()

	config := c.wasiConfigNew()
	argsOK := c.setArgv(config, len(args), cStrings(&pinner, args))
	envOK := c.setEnv(config, len(names), cStrings(&pinner, names), cStrings(&pinner, values))
	if !argsOK || !envOK {
		return nil, errors.New("an argument or a variable is not UTF-8")
	}
	c.inheritStdin(config)
	c.inheritStdout(config)
	c.inheritStderr(config)
	// The mounts decide what is read-only.
	if !c.preopenDir(config, "/", "/", true) {
		return nil, errors.New("the container's user cannot open its root directory")
	}

	s := &Store{c: c, context: c.storeContext(c.storeNew(e.engine, 0, 0)), linker: c.linkerNew(e.engine)}
	if err := c.check(c.setWASI(s.context, config)); err != nil {
		return nil, err
	}
	c.setWASIHTTP(s.context)
	if err := c.check(c.linkerAddWASI(s.linker)); err != nil {
		return nil, err
	}
	return s, c.check(c.linkerAddHTTP(s.linker))
}

// cStrings returns a C array of C strings. It is never empty, because Rust takes no null pointer for a slice.
func cStrings(pinner *runtime.Pinner, list []string) []*byte {
	pointers := make([]*byte, len(list)+1)
	for i, text := range list {
		pointers[i] = &append([]byte(text), 0)[0]
		pinner.Pin(pointers[i])
	}
	return pointers
}

// Func is a function that an instance exports.
type Func struct {
	store    *Store
	function *plainStruct
}

// Instantiate creates an instance of a component, and returns the function at a path of export names.
func (s *Store) Instantiate(component *Component, path ...string) (Func, error) {
	instance := new(plainStruct)
	if err := s.c.check(s.c.instantiate(s.linker, s.context, component.component, instance)); err != nil {
		return Func{}, err
	}

	var index handle
	for _, name := range path {
		if index = s.c.exportIndex(instance, s.context, index, name, len(name)); index == 0 {
			return Func{}, errors.New("it does not export " + name)
		}
	}
	f := Func{store: s, function: new(plainStruct)}
	if !s.c.getFunc(instance, s.context, index, f.function) {
		return Func{}, errors.New("its export " + path[len(path)-1] + " is not a function")
	}
	return f, nil
}

// Replace makes f the only function of an interface, for the instances that are created from now on.
func (s *Store) Replace(interfaceName, functionName string, f Func) error {
	c := s.c
	var forward hostFunction = func(_ uintptr, context, _ handle, args, argCount, results, resultCount uintptr) handle {
		return c.callForward(f.function, context, args, argCount, results, resultCount)
	}

	c.linkerAllowShadowing(s.linker, true)
	root := c.linkerRoot(s.linker)
	defer c.linkerInstanceDelete(root)
	var instance handle
	if err := c.check(c.linkerAddInstance(root, interfaceName, len(interfaceName), &instance)); err != nil {
		return err
	}
	defer c.linkerInstanceDelete(instance)
	return c.check(c.linkerAddFunc(instance, functionName, len(functionName), purego.NewCallback(forward), 0, 0))
}

// Run calls a function that takes nothing and returns a result, and reports whether that is ok.
func (f Func) Run() (bool, error) {
	const resultKind = 19
	c := f.store.c
	var result resultValue
	if err := c.check(c.callRun(f.function, f.store.context, 0, 0, &result, 1)); err != nil {
		return false, err
	}
	if result.kind != resultKind {
		return false, errors.New("its function run does not return a result")
	}
	return result.isOK, nil
}
