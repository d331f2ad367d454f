package policy_test

import (
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// hostDir mounts a directory of the host, as the spec's last mount.
func hostDir(dir, destination string, options ...string) change {
	return all(mount("bind", dir, destination, options...), source(policy.Source{Location: at(dir), Type: fs.ModeDir}, nil))
}

func admitWith(t *testing.T, settings string, edit change) *policy.Decision {
	r := request(t, "ctr-plain")
	edit(r)
	return withProfile(t, settings).Admit(r)
}

func TestReadOnlyPathsAreFoundWhereverAMountStarts(t *testing.T) {
	const settings = "mounts.readonly = ['.git/hooks/', './.claude', 'docs/private']"
	listed := []string{".claude", ".git/hooks", "docs/private"}
	for _, c := range []struct {
		source, destination string
		more                []string
	}{
		{"/srv/project", "/work", nil},
		{"/srv/project/.git", "/git", []string{"hooks"}},
		{"/srv/bare", "/work/.git", []string{"hooks"}},
		{"/srv/project/.git/hooks", "/hooks", []string{"."}},
		{"/srv/project/.claude", "/settings", []string{"."}},
		{"/srv/agent-state", "/root/.claude", nil},
		{"/srv/project/.claude/worktrees/one", "/work", nil},
		{"/srv/project/docs", "/docs", nil},
		{"/srv/project.git", "/work", nil},
	} {
		d := admitWith(t, settings, hostDir(c.source, c.destination))
		require.Len(t, d.ReadOnly, 1, d.Refusal())
		assert.ElementsMatch(t, slices.Concat(listed, c.more), d.ReadOnly[0].Paths, "%s at %s", c.source, c.destination)
	}
}

func TestProtectingGitsConfigurationProtectsItsRedirections(t *testing.T) {
	d := admitWith(t, "mounts.readonly = ['*/.git/config', 'my.git/config']", hostDir("/srv/project", "/work"))
	assert.ElementsMatch(t, []string{
		"*/.git/config", "*/.git/commondir", "*/.git/config.worktree",
		"*/.git/worktrees/*/commondir", "*/.git/worktrees/*/config.worktree", "my.git/config",
	}, d.ReadOnly[0].Paths)
}

func TestAProtectedMountIsARecursiveSlave(t *testing.T) {
	d := admitWith(t, "mounts.readonly = ['.mcp.json']", hostDir("/srv/project", "/work", "bind", "rrw", "rprivate", "nosuid"))
	last := len(d.Spec.Mounts) - 1
	assert.True(t, d.Protects(last))
	assert.Equal(t, []string{"nosuid", "rbind", "rslave"}, d.Spec.Mounts[last].Options)
	assert.Contains(t, d.Changes, "made .mcp.json read-only in /work")

	plan, err := d.Plan()
	require.NoError(t, err)
	assert.Equal(t, d.ReadOnly, plan.Decision().ReadOnly)
}

func TestOnlyWritableHostMountsAreProtected(t *testing.T) {
	p := withProfile(t, "mounts.readonly = ['.mcp.json']")
	for _, spec := range []string{"docker26-volume", "nerdctl-volume", "nerdctl-bind-ro", "kubelet-volumes-app"} {
		d := p.Admit(request(t, spec))
		require.True(t, d.Admitted(), d.Refusal())
		assert.Empty(t, d.ReadOnly, spec)
	}
	for _, spec := range []string{"docker26-bind", "nerdctl-bind", "ctr-bind"} {
		assert.Len(t, p.Admit(request(t, spec)).ReadOnly, 1, spec)
	}
}

func TestABackendThatCannotProtectAMountIsPassedOver(t *testing.T) {
	const both = "backends = ['runc', 'gvisor']\nmounts.readonly = ['.mcp.json']\n"
	const shim = "backends = ['other', 'gvisor']\nmounts.readonly = ['.mcp.json']\n" +
		"[backends.other]\nshim = 'io.containerd.x.v2'\n"
	project := hostDir("/srv/project", "/work")
	for settings, want := range map[string]string{
		both:                                "runc",
		both + "waive = ['harden.seccomp']": "gvisor",
		shim + "isolation = 'container'":    "other",
		shim + "isolation = 'sandbox'":      "gvisor",
	} {
		assert.Equal(t, want, admitWith(t, settings, project).Backend.Name, settings)
	}

	for _, name := range []string{"CAP_SYS_ADMIN", "CAP_DAC_READ_SEARCH"} {
		settings := both + "capabilities.allow = ['" + name + "']"
		assert.Equal(t, "gvisor", admitWith(t, settings, all(project, capability(bounding, name))).Backend.Name)
		assert.Equal(t, "runc", admitWith(t, settings, capability(bounding, name)).Backend.Name, "with no host mount")

		exec := &specs.Process{Args: []string{"sh"}, Cwd: "/", Capabilities: &specs.LinuxCapabilities{Bounding: []string{name}}}
		_, verdict := admitWith(t, settings+"\nmode = 'audit'", project).AdmitExec(&policy.ExecRequest{Process: exec})
		assert.Equal(t, []string{"floor.capability"}, checksOf(verdict.Violations))
	}
}

func TestAGlobInMountsAllowMatchesWholeNames(t *testing.T) {
	const settings = "mounts.allow = ['/home/*/project', '/srv/job-*', '/data/[a]']"
	for dir, admitted := range map[string]bool{
		"/home/one/project":      true,
		"/home/one/project/src":  true,
		"/srv/job-17/out":        true,
		"/data/[a]":              true,
		"/data/a":                false,
		"/home/one/projects":     false,
		"/home/one/two/project":  false,
		"/home/one/project/.ssh": false,
		"/srv":                   false,
		"/srv/other/job-17":      false,
	} {
		assert.Equal(t, admitted, admitWith(t, settings, hostDir(dir, "/work")).Admitted(), dir)
	}
	assert.True(t, admitWith(t, settings, all(bind("/mnt/alias"), boundFrom("/home/one/project"))).Admitted())
}

func TestAnUnusableMountsEntryIsNamedWithItsFix(t *testing.T) {
	for setting, want := range map[string]string{
		"readonly = ['/work/.git']":                        "write it from the mount's top",
		"readonly = ['~/.bashrc']":                         "write it from the mount's top",
		"readonly = ['a/../../b']":                         "could lead out of the mount",
		"readonly = ['']":                                  "names nothing inside a mount",
		"readonly = ['**/.git/hooks']":                     "one * for each level",
		"readonly = ['*/[a']":                              "close each [",
		"readonly = ['!.claude/x']":                        "no exceptions",
		`readonly = ['.git\hooks']`:                        "separate its names with /",
		"allow = ['/home/**']":                             "one * for each level",
		"allow = ['*/project']":                            "not an absolute path",
		"readonly = [" + strings.Repeat("'a',", 257) + "]": "the limit is 256",
	} {
		_, err := policy.Parse([]byte("version = 1\n[profiles.sandboxed]\nmounts." + setting))
		assert.ErrorContains(t, err, want, setting)
	}
}

func TestHooksWithoutTheirConfigurationGetAWarning(t *testing.T) {
	warnings := withProfile(t, "mounts.readonly = ['.git/hooks']").Warnings()
	require.Len(t, warnings, 1)
	assert.Contains(t, warnings[0].Message, "but not .git/config")
	assert.Empty(t, withProfile(t, "mounts.readonly = ['.git/hooks', '.git/config']").Warnings())
}
