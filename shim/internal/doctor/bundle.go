package doctor

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// These are the files in a trial's bundle, besides config.json and rootfs.
const (
	policyFile = "policy.toml"
	auditFile  = "audit.jsonl"
	outputFile = "output"
)

// runcVersionCheck is the only admission check that is about the backend itself rather than the workload.
const runcVersionCheck = "runc.version"

// emptyModule is the binary encoding of the WebAssembly module (module (func (export "_start"))).
const emptyModule = "\x00asm\x01\x00\x00\x00" + // magic and version
	"\x01\x04\x01\x60\x00\x00" + // type section
	"\x03\x02\x01\x00" + // function section
	"\x07\x0a\x01\x06_start\x00\x00" + // export section
	"\x0a\x04\x01\x02\x00\x0b" // code section

// emptyComponent is the binary encoding of a component whose wasi:cli/run returns ok.
const emptyComponent = "\x00asm\x0d\x00\x01\x00" + // magic, version and layer
	"\x01\x24\x00asm\x01\x00\x00\x00" + // a core module, whose function run returns 0:
	"\x01\x05\x01\x60\x00\x01\x7f\x03\x02\x01\x00\x07\x07\x01\x03run\x00\x00\x0a\x06\x01\x04\x00\x41\x00\x0b" +
	"\x02\x04\x01\x00\x00\x00" + // its instance
	"\x06\x09\x01\x00\x00\x01\x00\x03run" + // an alias of that function
	"\x07\x08\x02\x6a\x00\x00\x40\x00\x00\x00" + // the type func() -> result
	"\x08\x06\x01\x00\x00\x00\x00\x01" + // the function, lifted to that type
	"\x05\x0a\x01\x01\x01\x00\x03run\x01\x00" + // an instance that has it
	"\x0b\x18\x01\x00\x12wasi:cli/run@0.2.0\x05\x00\x00" // its export

// trial describes a test container on one backend.
type trial struct {
	backend      policy.Backend
	capabilities policy.Capabilities
	// program is the backend's own program, as Probe found it.
	program   string
	frontPath string
}

// workload is the program that a test container runs.
type workload struct {
	// name is the program's path in the container.
	name       string
	executable []byte
	// wantOutput must occur in what the program prints.
	wantOutput string
}

// workload returns a program that the backend can run with no image: the front binary, which is statically linked,
// or the least program of an engine's own kind.
func (t trial) workload() (workload, error) {
	switch c := t.capabilities; {
	case c.LinuxPrograms:
	case c.WasmModules:
		return workload{name: "/trial", executable: []byte(emptyModule)}, nil
	case c.WasmComponents:
		return workload{name: "/trial", executable: []byte(emptyComponent)}, nil
	case c.Scripts:
		// The variable is one that the script gets through a preloaded module, which an old Deno cannot do.
		return workload{name: "/trial.ts", executable: []byte(`console.log(Deno.env.get("TRIAL"))`), wantOutput: "passed"}, nil
	}
	front, err := os.ReadFile(t.frontPath)
	if err != nil {
		return workload{}, fmt.Errorf("the trial needs the shim as its program: %w", err)
	}
	return workload{name: "/trial", executable: front, wantOutput: invocation.FrontBinary}, nil
}

// policyText returns a policy that offers only the backend under test. It waives runc.version so that an old runc is
// still tested, and log.uri because the container's output goes to a file.
func (t trial) policyText(auditPath string) string {
	settings := fmt.Sprintf("path = %q", t.program)
	if t.backend.Platform != "" {
		settings += fmt.Sprintf(", platform = %q", t.backend.Platform)
	}
	if t.backend.Shim != "" {
		settings = fmt.Sprintf("shim = %q, isolation = %q", t.program, t.backend.Isolation)
	}
	const format = `version = 1
audit.path = %[1]q
backends.%[2]q = { %[3]s }
profiles.sandboxed = { backends = [%[2]q], waive = [%[4]q, "log.uri"] }
`
	return fmt.Sprintf(format, auditPath, t.backend.Name, settings, runcVersionCheck)
}

// writeBundle writes the policy, the spec and a rootfs that holds only the executable.
func (t trial) writeBundle(bundle, id string, w workload) error {
	policyText := t.policyText(filepath.Join(bundle, auditFile))
	if err := os.WriteFile(filepath.Join(bundle, policyFile), []byte(policyText), 0o600); err != nil {
		return err
	}

	spec, err := json.Marshal(trialSpec(id, w.name))
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(bundle, "config.json"), spec, 0o600); err != nil {
		return err
	}

	rootfs := filepath.Join(bundle, "rootfs")
	if err := os.Mkdir(rootfs, 0o755); err != nil {
		return err
	}
	program := filepath.Join(rootfs, w.name)
	if err := os.WriteFile(program, w.executable, 0o600); err != nil {
		return err
	}
	// An engine does not run as root, so the operator's umask must not apply.
	for _, path := range []string{rootfs, program} {
		if err := os.Chmod(path, 0o755); err != nil {
			return err
		}
	}
	return nil
}

func trialSpec(id, program string) specs.Spec {
	return specs.Spec{
		Version: specs.Version,
		Root:    &specs.Root{Path: "rootfs"},
		Process: &specs.Process{
			Args:            []string{program, "-version"},
			Env:             []string{"TRIAL=passed"},
			Cwd:             "/",
			Capabilities:    &specs.LinuxCapabilities{},
			NoNewPrivileges: true,
		},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs"},
		},
		Linux: &specs.Linux{
			CgroupsPath: "/" + id,
			Namespaces: []specs.LinuxNamespace{
				{Type: specs.PIDNamespace},
				{Type: specs.MountNamespace},
				{Type: specs.NetworkNamespace},
				{Type: specs.IPCNamespace},
				{Type: specs.UTSNamespace},
			},
		},
	}
}
