// Command compat is a program that someone could have written against bulkhead's first release, commit e778ee0. It
// uses every name that the release exported and implements every interface, and it must keep compiling and working.
//
// The api_*.go files list those names with their types, as go/types reported them for that commit. Do not edit them
// to follow a rename: keep the old name in that package's deprecated.go.
//
// With no arguments it prints what a policy decides for a few specs. With arguments it is the bulkhead command, with
// a backend of its own added.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends/gvisor"
	"github.com/bulkhead-runtime/bulkhead/backends/runc"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/cli"
)

const policyText = `version = 1
default_profile = "agents"

[profiles.agents]
backends = ["gvisor"]
network.egress = "allowlist"
network.allow = ["example.test:443"]
limits.memory = "256MiB"

[profiles.trusted]
backends = ["runc"]

[[rules]]
name = "builds"
match.namespace = "ci"
profile = "trusted"
`

func main() {
	if len(os.Args) > 1 {
		os.Exit(runCLI())
	}
	if err := printDecisions(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func runCLI() int { return cli.Main(runc.New(), gvisor.New(), ownBackend{}) }

func printDecisions() error {
	parsed, err := policy.Parse([]byte(policyText))
	if err != nil {
		return err
	}

	agent := parsed.Admit(&policy.Request{Namespace: "default", ID: "agent", Spec: newSpec()})
	printDecision("agent", agent)
	fmt.Println("agent may reach", agent.Network.Allow, "with", agent.Limits.Memory>>20, "MiB")

	printDecision("build", parsed.Admit(&policy.Request{Namespace: "ci", ID: "build", Spec: newSpec()}))

	escape := newSpec()
	escape.Mounts = append(escape.Mounts, specs.Mount{Type: "bind", Source: "/etc", Destination: "/host"})
	printDecision("escape", parsed.Admit(&policy.Request{Namespace: "default", ID: "escape", Spec: escape}))

	privileged := newSpec().Process
	privileged.Capabilities.Bounding = []string{"CAP_SYS_ADMIN"}
	_, verdict := agent.AdmitExec(&policy.ExecRequest{Process: privileged})
	fmt.Println("a privileged exec is admitted:", verdict.Admitted())

	_, err = policy.Parse([]byte("version = 1\nunknown = true\n"))
	if invalid, ok := errors.AsType[*policy.ParseError](err); ok {
		fmt.Println("a bad policy has a problem on line", invalid.Problems[0].Line)
	}
	return nil
}

func printDecision(name string, d *policy.Decision) {
	if !d.Admitted() {
		fmt.Printf("%s: refused by %s\n", name, d.Violations[0].Check)
		return
	}
	fmt.Printf("%s: profile %s, on %s (%s), egress %s\n", name, d.Profile, d.Backend.Name, d.Backend.Isolation, d.Egress)
}

func newSpec() *specs.Spec {
	return &specs.Spec{
		Version: specs.Version,
		Root:    &specs.Root{Path: "/srv/rootfs"},
		Process: &specs.Process{Args: []string{"/bin/sh"}, Cwd: "/", Capabilities: &specs.LinuxCapabilities{}},
		Mounts:  []specs.Mount{{Type: "tmpfs", Source: "tmpfs", Destination: "/dev"}},
		Linux: &specs.Linux{Namespaces: []specs.LinuxNamespace{
			{Type: specs.PIDNamespace},
			{Type: specs.MountNamespace},
			{Type: specs.NetworkNamespace},
			{Type: specs.IPCNamespace},
			{Type: specs.UTSNamespace},
		}},
	}
}
