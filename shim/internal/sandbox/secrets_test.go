package sandbox_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/stdio"
)

// Every real value in these tests has this text, and no placeholder can.
const marker = "!real!"

func realValue(n int) string { return fmt.Sprintf("sk-ant-api03-%s%026d", marker, n) }

// secretTable returns a secrets table for KEY. With no file, the value is the client's.
func secretTable(file, host string) string {
	table := fmt.Sprintf("\n[[profiles.sandboxed.secrets]]\nenv = 'KEY'\nhosts = [%q]\n", host)
	if file != "" {
		table += fmt.Sprintf("file = %q\n", file)
	}
	return table
}

var withClientSecret = listed + secretTable("", "a.example:443")

func writeFile(t *testing.T, path, text string) string {
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func withEnv(variables ...string) func(*specs.Spec) {
	return func(spec *specs.Spec) { spec.Process.Env = append(spec.Process.Env, variables...) }
}

// valuesOf returns the value of each entry of a variable.
func valuesOf(name string, process *specs.Process) (values []string) {
	for _, variable := range process.Env {
		if value, found := strings.CutPrefix(variable, name+"="); found {
			values = append(values, value)
		}
	}
	return values
}

func (f *fixture) specOf(id string) *specs.Spec {
	return f.Backend.Container(id).Request.Decision.Spec
}

// keyOf returns what the backend was given in a container's KEY.
func (f *fixture) keyOf(id string) string {
	values := valuesOf("KEY", f.specOf(id).Process)
	require.Len(f.t, values, 1)
	return values[0]
}

func admitExec(ctx context.Context, c *sandbox.Container, env ...string) (*specs.Process, error) {
	process := sandboxtest.Process()
	process.Env = env
	admitted, err := c.AdmitExec(ctx, "job", process, stdio.Config{})
	return admitted.Process, err
}

func (f *fixture) exec(c *sandbox.Container, env ...string) *specs.Process {
	process, err := admitExec(f.t.Context(), c, env...)
	require.NoError(f.t, err)
	return process
}

func (f *fixture) credentials() []secret.Credential {
	return f.Host.Gateways()[0].Rules().Keys.Credentials
}

// assertNoValue searches what the backend was given for a container, its files, and the audit log.
func (f *fixture) assertNoValue(c *sandbox.Container) {
	given, err := json.Marshal(f.Backend.Container(c.Record().ID).Request.Decision)
	require.NoError(f.t, err)
	assert.NotContains(f.t, string(given), marker)

	var searched []string
	for _, root := range []string{c.Record().Bundle, f.RunDir, f.AuditPath} {
		require.NoError(f.t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			text, err := os.ReadFile(path)
			assert.NotContains(f.t, string(text), marker, path)
			searched = append(searched, entry.Name())
			return err
		}))
	}
	assert.Subset(f.t, searched, []string{"config.json", "bulkhead.json", "audit.jsonl"})
}

func TestAClientsValueIsReplacedWhereverItOccurs(t *testing.T) {
	settings := "annotations.allow = ['note']\nhooks.allow = ['/bin/true']\n" + withClientSecret
	withManager(t, settings, func(t *testing.T, f *fixture) {
		f.Backend.Capabilities.RuntimeHooks = true
		value := realValue(1)
		c := f.run("app", withEnv("KEY="+value+"\n", "URL=https://me:"+value+"@a.example", "KEY="+value),
			func(spec *specs.Spec) {
				spec.Process.Args = []string{"/bin/" + value, "--key=" + value}
				spec.Annotations["note"] = value
				spec.Hooks = &specs.Hooks{Poststop: []specs.Hook{
					{Path: "/bin/true", Args: []string{"true", value}, Env: []string{"KEY=" + value}},
				}}
			})

		require.Len(t, f.credentials(), 1)
		placeholder := f.credentials()[0].Placeholder
		assert.Equal(t, secret.Credential{Env: "KEY", Placeholder: placeholder, Value: value}, f.credentials()[0])

		spec := f.specOf("app")
		assert.Equal(t, []string{placeholder, placeholder}, valuesOf("KEY", spec.Process))
		assert.Equal(t, []string{"https://me:" + placeholder + "@a.example"}, valuesOf("URL", spec.Process))
		assert.Equal(t, "--key="+placeholder, spec.Process.Args[1])
		assert.Equal(t, placeholder, spec.Annotations["note"])
		assert.Equal(t, []string{"KEY=" + placeholder}, spec.Hooks.Poststop[0].Env)
		assert.Subset(t, f.AuditRecords()[0].Changes,
			[]string{"put a placeholder in KEY", "replaced the value of KEY in hooks.poststop.env"})
		f.assertNoValue(c)

		shown := f.mustAsk(control.Request{Show: true}).Status.Rules
		assert.Nil(t, shown.Keys)
		assert.Len(t, shown.Secrets, 1)
	})
}

func TestWhatIsNoValueIsLeftAlone(t *testing.T) {
	withManager(t, withClientSecret, func(t *testing.T, f *fixture) {
		c := f.run("app")
		assert.Empty(t, valuesOf("KEY", f.specOf("app").Process))
		assert.Equal(t, []string{"KEY=", "KEYS=other-text"}, f.exec(c, "KEY=", "KEYS=other-text").Env[:2])
		assert.Empty(t, f.credentials())

		// A short value is replaced in its own variable alone.
		short := f.exec(c, "KEY=test", "MODE=test")
		assert.Equal(t, []string{"test"}, valuesOf("MODE", short))
		placeholder := valuesOf("KEY", short)[0]
		assert.Equal(t, []string{placeholder}, valuesOf("KEY", f.exec(c, "KEY="+placeholder)))
		assert.Equal(t, []secret.Credential{{Env: "KEY", Placeholder: placeholder, Value: "test"}}, f.credentials())
	})
}

func TestAFileSecretIsSetInEveryProcessButThePause(t *testing.T) {
	file := filepath.Join(t.TempDir(), "key")
	withManager(t, listed+secretTable(file, "a.example"), func(t *testing.T, f *fixture) {
		request := f.Request(pod, sandboxtest.Pause(pod))
		_, err := f.Manager.Admit(t.Context(), request)
		require.ErrorIs(t, err, errdefs.ErrPermissionDenied)
		require.ErrorContains(t, err, "[secret.invalid]: the file of secret KEY cannot be used")
		f.AssertNothingLeft(request)

		writeFile(t, file, realValue(1)+"\n")
		f.run(pod, sandboxtest.Pause(pod))
		assert.Empty(t, valuesOf("KEY", f.specOf(pod).Process))

		bare := f.run("bare", sandboxtest.MemberOf(pod), withEnv("COPY="+realValue(1)))
		placeholder := f.keyOf("bare")
		own := f.run("own", sandboxtest.MemberOf(pod), withEnv("KEY="+realValue(2), "COPY="+realValue(2)))
		assert.Equal(t, placeholder, f.keyOf("own"))
		f.assertNoValue(bare)
		f.assertNoValue(own)

		writeFile(t, file, realValue(3))
		exec := f.exec(bare, "KEY=placeholder", "NOTE=a placeholder", "OLD="+realValue(1), "NEW="+realValue(3))
		assert.Equal(t, []string{"KEY=" + placeholder, "NOTE=a placeholder", "OLD=" + placeholder, "NEW=" + placeholder},
			exec.Env[:4])

		require.NoError(t, os.Remove(file))
		assert.Equal(t, []string{placeholder}, valuesOf("KEY", f.exec(bare)))
		assert.Equal(t, []secret.Credential{{Env: "KEY", Placeholder: placeholder}}, f.credentials())
	})
}

func TestANewValueReachesTheGatewayOnceAndBeforeItsProcess(t *testing.T) {
	withManager(t, withClientSecret, func(t *testing.T, f *fixture) {
		pause := f.create(pod, sandboxtest.Pause(pod))
		f.create("early", sandboxtest.MemberOf(pod), withEnv("KEY="+realValue(1)))
		f.start(pause)
		require.Len(t, f.credentials(), 1)

		updates := 0
		f.Host.OnUpdate = func(ctx context.Context) (int, error) {
			updates++
			return 0, ctx.Err()
		}
		same := f.create("same", sandboxtest.MemberOf(pod), withEnv("KEY="+realValue(1)))
		f.create("other", sandboxtest.MemberOf(pod), withEnv("KEY="+realValue(2), "FIRST="+realValue(1)))
		assert.Equal(t, f.keyOf("early"), f.keyOf("same"))
		assert.Equal(t, secret.Credential{Env: "KEY", Placeholder: f.keyOf("other"), Value: realValue(2)}, f.credentials()[1])
		assert.Equal(t, []string{f.keyOf("early")}, valuesOf("FIRST", f.specOf("other").Process))

		// A client that has given up must not make the change fail, since that would kill the sandbox.
		gone, cancel := context.WithCancel(t.Context())
		cancel()
		var execs sync.WaitGroup
		for range 8 {
			execs.Go(func() {
				process, err := admitExec(gone, same, "KEY="+realValue(3))
				if assert.NoError(t, err) {
					assert.Equal(t, []string{f.credentials()[2].Placeholder}, valuesOf("KEY", process))
				}
			})
		}
		execs.Wait()
		assert.Equal(t, 2, updates)
		assert.Empty(t, f.exitReasons())
	})
}

func TestAValueThatTheGatewayDoesNotTakeEndsTheSandbox(t *testing.T) {
	withManager(t, withClientSecret, func(t *testing.T, f *fixture) {
		c := f.run("app")
		f.Host.OnUpdate = func(context.Context) (int, error) { return 0, errInjected }

		_, err := admitExec(t.Context(), c, "KEY="+realValue(1))
		require.Error(t, err)
		assert.Contains(t, f.exitReasons(), "app")
	})
}

func TestARefusalQuotesNoValueAndKeepsNone(t *testing.T) {
	value := realValue(1)
	for name, c := range map[string]struct {
		edit    func(*specs.Spec)
		refusal string
	}{
		"another check": {func(s *specs.Spec) {
			s.Process.Args[0] = value
			s.Hooks = &specs.Hooks{Poststop: []specs.Hook{{Path: "/bin/true", Args: []string{value}}}}
		}, "[hook"},
		"two lines": {withEnv("KEY=" + value + "\n" + value), "[secret.invalid]: the value of KEY has more than one line"},
		"a path":    {func(s *specs.Spec) { s.Process.Cwd = value }, "KEY also occurs in process.cwd"},
		"a mount":   {func(s *specs.Spec) { s.Mounts[1].Options = []string{value} }, "KEY also occurs in mounts.options"},
		"a sysctl":  {func(s *specs.Spec) { s.Linux.Sysctl = map[string]string{"a": value} }, "occurs in linux.sysctl"},
		"a key":     {func(s *specs.Spec) { s.Annotations[value] = "" }, "occurs in the key of an annotation"},
		"a trait":   {func(s *specs.Spec) { s.Annotations["io.bulkhead.traits"] = value }, "annotation io.bulkhead.traits"},
	} {
		t.Run(name, func(t *testing.T) {
			withManager(t, withClientSecret, func(t *testing.T, f *fixture) {
				pause := f.run(pod, sandboxtest.Pause(pod))
				for _, place := range []func(*specs.Spec){sandboxtest.MemberOf(pod), withEnv()} {
					_, err := f.Manager.Admit(t.Context(), f.Request("app", place, withEnv("KEY="+value), c.edit))
					require.ErrorIs(t, err, errdefs.ErrPermissionDenied)
					require.ErrorContains(t, err, c.refusal)
					assert.NotContains(t, err.Error(), marker)
				}
				assert.Empty(t, f.credentials())
				f.assertNoValue(pause)
			})
		})
	}
}

func TestARefusalQuotesNoValueOfAnotherProfile(t *testing.T) {
	keyed := "\n[profiles.keyed]\nbackends = ['fake']\n" + strings.ReplaceAll(withClientSecret, "sandboxed", "keyed") +
		"[[rules]]\nmatch.annotations.keyed = 'yes'\nprofile = 'keyed'"
	withValues := func(spec *specs.Spec) {
		spec.Annotations["keyed"] = "yes"
		spec.Process.Args[0] = "/" + realValue(1)
		spec.Process.Env = append(spec.Process.Env, "KEY="+realValue(1))
	}
	for _, settings := range []string{listed, listed + strings.Replace(secretTable("", "a.example"), "KEY", "OWN", 1)} {
		withManager(t, settings+keyed, func(t *testing.T, f *fixture) {
			pause := f.run(pod, sandboxtest.Pause(pod))
			for refusal, edit := range map[string]func(*specs.Spec){
				"[pod.mismatch]": sandboxtest.MemberOf(pod),
				"[spec.invalid]": func(spec *specs.Spec) { spec.Process.Cwd = "relative" },
			} {
				_, err := f.Manager.Admit(t.Context(), f.Request("app", withValues, edit))
				require.ErrorContains(t, err, refusal)
				assert.NotContains(t, err.Error(), marker)
			}
			f.assertNoValue(pause)
		})
	}
}

func TestAValueCannotEraseTheAnnotationThatChoseTheProfile(t *testing.T) {
	settings := withClientSecret + `
[profiles.loose]
backends = ["fake"]
[[rules]]
match.annotations.team = "untrusted-agents"
profile = "sandboxed"`
	withManager(t, settings, func(t *testing.T, f *fixture) {
		text, err := os.ReadFile(f.PolicyPath)
		require.NoError(t, err)
		writeFile(t, f.PolicyPath, "default_profile = 'loose'\n"+string(text))
		inTeam := func(spec *specs.Spec) { spec.Annotations["team"] = "untrusted-agents" }

		_, err = f.Manager.Admit(t.Context(), f.Request("app", inTeam, withEnv("KEY=untrusted-agents")))
		require.ErrorContains(t, err, "an annotation that chooses profile sandboxed")
		f.assertNoValue(f.run("app", inTeam, withEnv("KEY="+realValue(1))))
	})
}

func TestASandboxHoldsOnlySoManyValues(t *testing.T) {
	withManager(t, withClientSecret, func(t *testing.T, f *fixture) {
		c := f.run("app")
		for n := range admission.MaxCredentials {
			f.exec(c, "KEY="+realValue(n))
		}

		_, err := admitExec(t.Context(), c, "KEY="+realValue(admission.MaxCredentials))
		require.ErrorContains(t, err, "already holds 256 values")
		assert.Equal(t, []string{f.credentials()[0].Placeholder}, valuesOf("KEY", f.exec(c, "KEY="+realValue(0))))
		f.assertNoValue(c)
	})
}

func TestPlaceholdersCannotBlowUpARequest(t *testing.T) {
	file := writeFile(t, filepath.Join(t.TempDir(), "key"), strings.Repeat("k", secret.MaxValueSize))
	withManager(t, listed+secretTable(file, "a.example"), func(t *testing.T, f *fixture) {
		c := f.run("app")
		f.exec(c, "KEY="+realValue(1), "COPIES="+strings.Repeat(realValue(1), 4))

		_, err := admitExec(t.Context(), c, "KEY="+realValue(1), "COPIES="+strings.Repeat(realValue(1), 1000))
		require.ErrorContains(t, err, "[spec.limit]: the placeholders for KEY would add more than 8 MiB to process.env")
	})
}

func TestPlaceholdersAreGivenInEveryMode(t *testing.T) {
	for name, c := range map[string]struct {
		settings string
		edit     func(*specs.Spec)
	}{
		"audit mode":  {"mode = 'audit'\n", withEnv()},
		"egress none": {"", func(spec *specs.Spec) { spec.Annotations["io.bulkhead.egress"] = "none" }},
	} {
		t.Run(name, func(t *testing.T) {
			withManager(t, c.settings+withClientSecret, func(t *testing.T, f *fixture) {
				app := f.run("app", withEnv("KEY="+realValue(1)), c.edit)
				assert.Len(t, f.keyOf("app"), len(realValue(1)))
				assert.NotContains(t, strings.Join(f.exec(app, "KEY="+realValue(2)).Env, " "), marker)
				f.assertNoValue(app)
			})
		})
	}
}

func TestARequestIsAuditedAndIsNoBlockedDestination(t *testing.T) {
	withManager(t, withClientSecret, func(t *testing.T, f *fixture) {
		f.run("app")
		f.Host.Gateways()[0].Callbacks.Exchange(network.Exchange{
			Action: network.Blocked, Method: "POST", Host: "a.example", Port: 443, Path: "/push", Status: 403,
		})

		last := f.AuditRecords()[1]
		assert.Equal(t, "http app blocked POST a.example/push",
			fmt.Sprint(last.Event, " ", last.ID, " ", last.Action, " ", last.Method, " ", last.Host, last.Path))
		assert.Empty(t, f.mustAsk(control.Request{Show: true}).Status.Blocked)
	})
}
