package policy_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// backendNameUses returns each place where a syntax tree names a built-in backend, by its constant or as a whole
// string. A message that merely recommends a backend does not count.
func backendNameUses(root ast.Node) []token.Pos {
	constants := []string{"Runc", "GVisor", "Firecracker", "Wasm", "V8", "Component"}
	names := []string{policy.Runc, policy.GVisor, policy.Firecracker, policy.Wasm, policy.V8, policy.Component}

	var uses []token.Pos
	for node := range ast.Preorder(root) {
		switch node := node.(type) {
		case *ast.Ident:
			if slices.Contains(constants, node.Name) {
				uses = append(uses, node.Pos())
			}
		case *ast.BasicLit:
			text, err := strconv.Unquote(node.Value)
			if err == nil && slices.Contains(names, strings.ToLower(text)) {
				uses = append(uses, node.Pos())
			}
		}
	}
	return uses
}

// declaresBackends reports whether a declaration of backends.go is one of those that have to name backends.
func declaresBackends(decl ast.Decl) bool {
	switch decl := decl.(type) {
	case *ast.FuncDecl:
		return decl.Name.Name == "defaultBackends"
	case *ast.GenDecl:
		value, ok := decl.Specs[0].(*ast.ValueSpec)
		return ok && (decl.Tok == token.CONST || value.Names[0].Name == "builtinBackends")
	}
	return false
}

func TestOnlyTheTableOfBackendsNamesABackend(t *testing.T) {
	sources, err := filepath.Glob("*.go")
	require.NoError(t, err)
	internal, err := filepath.Glob("internal/*/*.go")
	require.NoError(t, err)

	fileSet := token.NewFileSet()
	usesInTable := 0
	for _, name := range slices.Concat(sources, internal) {
		if strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(fileSet, name, nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		for _, decl := range file.Decls {
			uses := backendNameUses(decl)
			if name == "backends.go" && declaresBackends(decl) {
				usesInTable += len(uses)
				continue
			}
			for _, use := range uses {
				t.Errorf("%s names a backend; use a field of Capabilities instead", fileSet.Position(use))
			}
		}
	}
	assert.Positive(t, usesInTable, "the search must find the table itself")
}

// declaredPolicy returns a policy whose only backend is a new one, with the given capabilities.
func declaredPolicy(t *testing.T, capabilities policy.Capabilities, settings string) *policy.Policy {
	text := "version = 1\n[profiles.sandboxed]\nbackends = ['new']\n" + settings
	backend := policy.Declaration{Name: "new", Isolation: policy.IsolationSandbox, Capabilities: capabilities}
	p, err := policy.ParseWith([]byte(text), backend)
	require.NoError(t, err)
	return p
}

func TestTheZeroCapabilitiesServeNothing(t *testing.T) {
	d := admit(t, declaredPolicy(t, policy.Capabilities{}, "mode = 'audit'"), "ctr-plain")
	assert.Equal(t, []string{"backend.none"}, checksOf(d.Violations))
	assert.Zero(t, policy.Default().Capabilities("unknown"))
}

func TestABackendThatEnforcesNoLimitIsGivenNone(t *testing.T) {
	capabilities := policy.Capabilities{LinuxPrograms: true}
	for _, limit := range []string{"limits.memory = '1GiB'", "limits.cpus = 1", "limits.pids = 5"} {
		d := admit(t, declaredPolicy(t, capabilities, limit), "ctr-plain")
		assert.Contains(t, d.Refusal(), "it cannot enforce a limit", limit)
	}

	unlimited := admit(t, declaredPolicy(t, capabilities, ""), "ctr-plain")
	require.Empty(t, unlimited.Violations)
	_, verdict := unlimited.AdmitUpdate(&specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: new(int64(1 << 30))}})
	assert.Contains(t, verdict.Refusal(), "cannot enforce a limit")
}

func TestABackendIsGivenOnlyWhatItDeclares(t *testing.T) {
	type capabilities = policy.Capabilities
	specialFile := func(mode fs.FileMode) change {
		return all(bind("/srv/file"), source(policy.Source{Location: at("/srv/file"), Type: mode}, nil))
	}
	mapping := []specs.LinuxIDMapping{{HostID: 100_000, Size: 65536}}
	program := specs.Hook{Path: "/opt/hook"}

	for name, c := range map[string]struct {
		edit  change
		needs capabilities
	}{
		"a device": {device("/dev/fuse", "c", 10, 229), capabilities{HostDevices: true}},
		"a device rule": {
			deviceRule(specs.LinuxDeviceCgroup{Allow: true, Type: "b", Access: "r"}),
			capabilities{HostDevices: true},
		},
		"a network interface": {
			linux(func(l *specs.Linux) { l.NetDevices = map[string]specs.LinuxNetDevice{"eth1": {}} }),
			capabilities{HostDevices: true},
		},
		"a mounted device": {specialFile(fs.ModeDevice), capabilities{HostDevices: true}},
		"a mounted FIFO":   {specialFile(fs.ModeNamedPipe), capabilities{HostDevices: true}},
		"a mounted socket": {specialFile(fs.ModeSocket), capabilities{HostSockets: true}},
		"a GPU":            {device("/dev/nvidia0", "c", 195, 0), capabilities{GPU: true}},

		"a prestart hook":        {hook("prestart", program), capabilities{RuntimeHooks: true}},
		"a poststop hook":        {hook("poststop", program), capabilities{RuntimeHooks: true}},
		"a createContainer hook": {hook("createContainer", program), capabilities{ContainerHooks: true}},

		"a user namespace": {namespace(specs.UserNamespace, ""), capabilities{UserNamespaces: true}},
		"UID mappings": {
			linux(func(l *specs.Linux) { l.UIDMappings = mapping }),
			capabilities{UserNamespaces: true},
		},
		"an idmapped mount":        {bind("/srv/work", "idmap"), capabilities{UserNamespaces: true}},
		"the host's PID namespace": {namespace(specs.PIDNamespace, "host"), capabilities{HostNamespaces: true}},
		"a limit on PIDs": {
			linux(func(l *specs.Linux) { l.Resources.Pids = &specs.LinuxPids{Limit: new(int64(5))} }),
			capabilities{CgroupLimits: true},
		},
		"a read-only path": {
			linux(func(l *specs.Linux) { l.ReadonlyPaths = []string{"/etc"} }),
			capabilities{ReadOnlyPaths: true},
		},
	} {
		t.Run(name, func(t *testing.T) {
			// Audit mode waives every check that it can, so only the missing capability is left to refuse.
			const settings = "mode = 'audit'\ngpu = true"
			without := declaredPolicy(t, capabilities{LinuxPrograms: true}, settings)
			require.Empty(t, admit(t, without, "ctr-plain").Violations)
			refused := admit(t, without, "ctr-plain", c.edit)
			assert.Equal(t, []string{"backend.none"}, checksOf(refused.Violations))

			c.needs.LinuxPrograms = true
			admitted := admit(t, declaredPolicy(t, c.needs, settings), "ctr-plain", c.edit)
			assert.Empty(t, admitted.Violations)
			assert.Equal(t, c.needs, admitted.Capabilities)
		})
	}
}

func TestGVisorIsPassedOverForWhatRunscWouldSkip(t *testing.T) {
	p := withProfile(t, "backends = ['gvisor']\nhooks.allow = ['/opt/hook']")
	program := specs.Hook{Path: "/opt/hook"}
	masks := func(path string) change { return linux(func(l *specs.Linux) { l.MaskedPaths = []string{path} }) }

	assert.Contains(t, admit(t, p, "ctr-plain", hook("startContainer", program)).Refusal(), "cannot run the startContainer hook")
	assert.Contains(t, admit(t, p, "ctr-plain", masks("/etc/shadow")).Refusal(), "does not apply the masked path /etc/shadow")
	assert.Empty(t, admit(t, p, "ctr-plain", hook("createContainer", program), masks("/proc/kcore"),
		mount("bind", "/dev/null", "/etc/shadow"), mount("tmpfs", "tmpfs", "/root")).Violations)
}

func TestAnExecAndAnUpdateNeedTheCapabilityToo(t *testing.T) {
	exec := &policy.ExecRequest{Process: &specs.Process{Args: []string{"id"}, Cwd: "/"}}
	update := &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Allow: true, Type: "b", Access: "r"}}}
	for _, declared := range []bool{false, true} {
		t.Run(fmt.Sprint("declared=", declared), func(t *testing.T) {
			capabilities := policy.Capabilities{LinuxPrograms: true, Exec: declared, HostDevices: declared}
			d := admit(t, declaredPolicy(t, capabilities, "mode = 'audit'"), "ctr-plain")

			_, verdict := d.AdmitExec(exec)
			assert.Equal(t, declared, verdict.Admitted(), "exec")
			_, verdict = d.AdmitUpdate(update)
			assert.Equal(t, declared, verdict.Admitted(), "update")
		})
	}
}
