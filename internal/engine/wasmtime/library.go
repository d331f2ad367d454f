// Package wasmtime binds the part of wasmtime's C API that compiles and runs a WASI 0.2 command.
//
// The library is opened at run time with purego, so bulkhead is built without cgo, and the engine is optional. The process
// runs one component and exits, so objects that it creates only once are never deleted.
package wasmtime

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/ebitengine/purego"
)

// handle is a pointer to one of the library's opaque objects.
type handle uintptr

// byteVec is wasm_byte_vec_t.
type byteVec struct {
	size uintptr
	data *byte
}

func (v byteVec) bytes() []byte { return unsafe.Slice(v.data, v.size) } //nolint:gosec // The library gives both.

// plainStruct has room for wasmtime_component_instance_t or wasmtime_component_func_t, whose fields are private.
type plainStruct [8]uint64

// resultValue is a wasmtime_component_val_t that holds a result.
type resultValue struct {
	kind uint8
	_    [7]byte
	isOK bool
	_    [55]byte
}

// hostFunction is wasmtime_component_func_callback_t. It returns an error object, or 0.
type hostFunction func(data uintptr, context, funcType handle, args, argCount, results, resultCount uintptr) handle

// library has the C functions. Those that return a handle named failure return an error object, or 0.
type library struct {
	engineNew       func() handle
	byteVecDelete   func(vec *byteVec)
	errorMessage    func(failure handle, message *byteVec)
	errorExitStatus func(failure handle, status *int32) bool
	watToWasm       func(text string, size int, binary *byteVec) (failure handle)

	componentNew         func(engine handle, binary []byte, size int, component *handle) (failure handle)
	componentSerialize   func(component handle, code *byteVec) (failure handle)
	componentDeserialize func(engine handle, path string, component *handle) (failure handle)
	componentType        func(component handle) handle
	typeImportNth        externGetter
	typeExportNth        externGetter

	storeNew     func(engine handle, data, finalizer uintptr) handle
	storeContext func(store handle) handle
	setWASI      func(context, config handle) (failure handle)
	setWASIHTTP  func(context handle)

	wasiConfigNew func() handle
	setArgv       func(config handle, count int, args []*byte) bool
	setEnv        func(config handle, count int, names, values []*byte) bool
	inheritStdin  func(config handle)
	inheritStdout func(config handle)
	inheritStderr func(config handle)
	preopenDir    func(config handle, hostPath, guestPath string, writable bool) bool

	linkerNew            func(engine handle) handle
	linkerAddWASI        func(linker handle) (failure handle)
	linkerAddHTTP        func(linker handle) (failure handle)
	linkerAllowShadowing func(linker handle, allow bool)
	linkerRoot           func(linker handle) handle
	linkerAddInstance    func(parent handle, name string, size int, instance *handle) (failure handle)
	linkerAddFunc        func(instance handle, name string, size int, callback, data, finalizer uintptr) (failure handle)
	linkerInstanceDelete func(instance handle)
	instantiate          func(linker, context, component handle, instance *plainStruct) (failure handle)

	exportIndex func(instance *plainStruct, context, parent handle, name string, size int) handle
	getFunc     func(instance *plainStruct, context, index handle, function *plainStruct) bool
	callForward func(function *plainStruct, context handle, args, argCount, results, resultCount uintptr) (failure handle)
	callRun     func(function *plainStruct, context handle, args, argCount uintptr, result *resultValue, one int) (failure handle)
}

// externGetter returns the name of a component type's nth import or export, or false if there is none.
type externGetter func(componentType, engine handle, nth int, name **byte, size *uintptr, extern *handle) bool

// versionMarker first appeared in wasmtime 49. The library has no function that tells its version. Version 48 sends
// requests with no Host header, and those before it give wasi_config_preopen_dir other arguments.
const versionMarker = "wasmtime_component_extern_type"

// loader binds functions, and remembers the first that is missing.
type loader struct {
	library uintptr
	missing string
}

func bind[Function any](l *loader, function *Function, name string) {
	address, err := purego.Dlsym(l.library, name)
	if err != nil {
		l.missing = name
		return
	}
	purego.RegisterFunc(function, address)
}

func openLibrary(path string) (*library, error) {
	opened, err := purego.Dlopen(path, purego.RTLD_LAZY)
	if err != nil {
		return nil, fmt.Errorf("open wasmtime's library: %w", err)
	}
	l := &loader{library: opened}
	c := &library{}
	bind(l, &c.engineNew, "wasm_engine_new")
	bind(l, &c.byteVecDelete, "wasm_byte_vec_delete")
	bind(l, &c.errorMessage, "wasmtime_error_message")
	bind(l, &c.errorExitStatus, "wasmtime_error_exit_status")
	bind(l, &c.watToWasm, "wasmtime_wat2wasm")
	bind(l, &c.componentNew, "wasmtime_component_new")
	bind(l, &c.componentSerialize, "wasmtime_component_serialize")
	bind(l, &c.componentDeserialize, "wasmtime_component_deserialize_file")
	bind(l, &c.componentType, "wasmtime_component_type")
	bind(l, &c.typeImportNth, "wasmtime_component_type_import_nth")
	bind(l, &c.typeExportNth, "wasmtime_component_type_export_nth")
	bind(l, &c.storeNew, "wasmtime_store_new")
	bind(l, &c.storeContext, "wasmtime_store_context")
	bind(l, &c.setWASI, "wasmtime_context_set_wasi")
	bind(l, &c.setWASIHTTP, "wasmtime_context_set_wasi_http")
	bind(l, &c.wasiConfigNew, "wasi_config_new")
	bind(l, &c.setArgv, "wasi_config_set_argv")
	bind(l, &c.setEnv, "wasi_config_set_env")
	bind(l, &c.inheritStdin, "wasi_config_inherit_stdin")
	bind(l, &c.inheritStdout, "wasi_config_inherit_stdout")
	bind(l, &c.inheritStderr, "wasi_config_inherit_stderr")
	bind(l, &c.preopenDir, "wasi_config_preopen_dir")
	bind(l, &c.linkerNew, "wasmtime_component_linker_new")
	bind(l, &c.linkerAddWASI, "wasmtime_component_linker_add_wasip2")
	bind(l, &c.linkerAddHTTP, "wasmtime_component_linker_add_wasi_http")
	bind(l, &c.linkerAllowShadowing, "wasmtime_component_linker_allow_shadowing")
	bind(l, &c.linkerRoot, "wasmtime_component_linker_root")
	bind(l, &c.linkerAddInstance, "wasmtime_component_linker_instance_add_instance")
	bind(l, &c.linkerAddFunc, "wasmtime_component_linker_instance_add_func")
	bind(l, &c.linkerInstanceDelete, "wasmtime_component_linker_instance_delete")
	bind(l, &c.instantiate, "wasmtime_component_linker_instantiate")
	bind(l, &c.exportIndex, "wasmtime_component_instance_get_export_index")
	bind(l, &c.getFunc, "wasmtime_component_instance_get_func")
	bind(l, &c.callForward, "wasmtime_component_func_call")
	bind(l, &c.callRun, "wasmtime_component_func_call")

	if _, err := purego.Dlsym(opened, versionMarker); err != nil {
		l.missing = versionMarker
	}
	if l.missing != "" {
		return nil, fmt.Errorf("%s has no %s; install the full C library of wasmtime 49 or later", path, l.missing)
	}
	return c, nil
}

// ExitError means that the component has called exit.
type ExitError struct {
	Status int
}

func (e *ExitError) Error() string { return fmt.Sprintf("exit status %d", e.Status) }

// check turns an error object into an error.
func (c *library) check(failure handle) error {
	if failure == 0 {
		return nil
	}
	var status int32
	if c.errorExitStatus(failure, &status) {
		return &ExitError{Status: int(status)}
	}
	var message byteVec
	c.errorMessage(failure, &message)
	defer c.byteVecDelete(&message)
	return errors.New(string(message.bytes()))
}
