package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/stretchr/testify/require"
)

// host is one test's view of a machine: a containerd, a policy and an audit log.
// When the test ends, it checks that nothing is left on that machine.
type host struct {
	testing.TB
	*daemon
	ctx       context.Context
	namespace string
	image     containerd.Image
	// backend is the one that the policy's default profile has.
	backend string
	// policy is empty if the shim is to find one by itself.
	policy, auditLog string
}

func newHost(t testing.TB, d *daemon, namespace string) *host {
	ctx, cancel := context.WithCancel(namespaces.WithNamespace(context.Background(), namespace))
	h := &host{TB: t, daemon: d, ctx: ctx, namespace: namespace, auditLog: "/var/log/bulkhead/audit.jsonl"}
	h.image = d.image(ctx, t, namespace)
	before := hostResources()
	t.Cleanup(func() {
		defer cancel()
		h.requireNoLeaks(before)
	})
	return h
}

// withProfile gives the host a policy whose default profile has one backend,
// and the given TOML settings. Those may go on to define other tables.
func (h *host) withProfile(backend, settings string) *host {
	dir := h.TempDir()
	h.backend = backend
	h.auditLog = filepath.Join(dir, "audit.jsonl")
	if backend == "external" {
		settings += "\n[backends.external]\nshim = 'io.containerd.runc.v2'\nisolation = 'container'"
	}
	h.policy = writeFile(h, filepath.Join(dir, "policy.toml"),
		fmt.Sprintf("version = 1\naudit.path = %q\ndefault_profile = 'test'\n[profiles.test]\nbackends = [%q]\n%s\n",
			h.auditLog, backend, settings))
	return h
}

// editPolicy replaces a part of the policy file.
func (h *host) editPolicy(old, replacement string) {
	h.Helper()
	text := readFile(h.policy)
	require.Contains(h, text, old)
	writeFile(h, h.policy, strings.Replace(text, old, replacement, 1))
}

// usesHostKernel reports whether the host's workloads share its kernel.
func (h *host) usesHostKernel() bool { return h.backend == "runc" || h.backend == "external" }

var lastID atomic.Int64

// newID returns a new ID. Some are prefixes of others, as c1 is of c10, because runsc looks containers up by prefix.
func newID() string { return fmt.Sprintf("c%d", lastID.Add(1)) }

func (h *host) ctr(stdin io.Reader, args ...string) result {
	return runCommand(stdin, "ctr", h.ctrArgs(args...)...)
}

// ctrArgs puts the flags that lead ctr to the host's containerd before args.
func (h *host) ctrArgs(args ...string) []string {
	return append([]string{"--address", h.socket(), "--namespace", h.namespace}, args...)
}

// ctrRun runs a shell script with ctr run and the given flags.
func (h *host) ctrRun(id, script string, flags ...string) result {
	return h.ctr(nil, h.ctrRunArgs(id, script, flags...)...)
}

func (h *host) ctrRunArgs(id, script string, flags ...string) []string {
	args := []string{"run", "--runtime", runtimeName, "--cgroup", cgroupRoot + "/" + id}
	if h.policy != "" {
		args = append(args, "--runtime-config-path", h.policy)
	}
	return slices.Concat(args, flags, []string{imageName, id, "sh", "-c", script})
}

// auditRecord is a line of the audit log.
type auditRecord struct {
	Version                                         int
	Time                                            time.Time
	Event, Namespace, ID, Profile, Backend, Request string
	Rule, Reason, Egress                            string
	ExitCode                                        *int `json:"exit_code"`
	Action, Protocol, Name, Address                 string
	Program, Path, Cwd                              string
	Args                                            []string
	Pid, Parent, UID, Port, Dropped                 int
	Allow                                           []string
	AllowPrivate                                    []string `json:"allow_private"`
	Detail, Checkpoint                              string
	Changes                                         []string
	Violations, Waived                              []struct{ Check, Message string }
}

// auditRecords returns the audit log's lines about one container.
func (h *host) auditRecords(id string) (found []auditRecord) {
	for line := range strings.Lines(readFile(h.auditLog)) {
		var r auditRecord
		require.NoError(h, json.Unmarshal([]byte(line), &r), line)
		if r.ID == id {
			found = append(found, r)
		}
	}
	return found
}

// exitRecord returns a container's one exit in the audit log.
func (h *host) exitRecord(id string) auditRecord {
	exits := slices.DeleteFunc(h.auditRecords(id), func(r auditRecord) bool { return r.Event != "exit" })
	require.Len(h, exits, 1)
	return exits[0]
}

// installPolicy makes the host's policy the default one, in /etc/bulkhead, for clients that pass no runtime options.
func (h *host) installPolicy() *host {
	writeFile(h, "/etc/bulkhead/policy.toml", readFile(h.policy))
	h.Cleanup(func() { _ = os.Remove("/etc/bulkhead/policy.toml") })
	return h
}

// auditEvents returns a container's audit records of the given kinds.
func (h *host) auditEvents(id string, kinds ...string) []auditRecord {
	return slices.DeleteFunc(h.auditRecords(id), func(r auditRecord) bool { return !slices.Contains(kinds, r.Event) })
}

// moveAuditLog changes the policy so that the audit log is in dir.
func (h *host) moveAuditLog(dir string) {
	moved := filepath.Join(dir, "audit.jsonl")
	h.editPolicy(h.auditLog, moved)
	h.auditLog = moved
}
