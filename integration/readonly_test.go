package integration

import (
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// protectingProfile waives mount.protected, so that a test can mount this machine's git.
const protectingProfile = `waive = ['mount.protected']
mounts.readonly = ['.git/hooks', '.git/config', '*/.git/hooks', '*/.git/config', '.mcp.json', '.vscode', 'ci/secrets/list']`

const gitAsTester = "git -c user.name=test -c user.email=test@example.test"

// newRepository returns a clone that has one commit, one hook and editor settings. Its origin is at ../origin.
func newRepository(t *testing.T) string {
	dir := t.TempDir()
	writeFile(t, dir+"/origin/file", "first\n")
	writeFile(t, dir+"/origin/.vscode/settings.json", "{}\n")
	shell(t, fmt.Sprintf("cd %s/origin; git init -qb main; git add .; %s commit -qm first; git clone -q . ../clone",
		dir, gitAsTester))
	writeScript(t, dir+"/clone/.git/hooks/pre-commit", "exit 0\n")
	return dir + "/clone"
}

// describeTree returns each path below dir with its mode, and its content or target.
func describeTree(t *testing.T, dir string) map[string]string {
	found := map[string]string{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		target, _ := os.Readlink(path)
		found[strings.TrimPrefix(path, dir)] = fmt.Sprint(must(entry.Info()).Mode(), " ", target, readFile(path))
		return nil
	}))
	return found
}

// succeeding returns those of the commands that succeed in the container's /work.
func (c *container) succeeding(commands ...string) []string {
	c.host.Helper()
	script := "cd /work || echo no /work\n"
	for _, command := range commands {
		script += fmt.Sprintf("if (%s) >/dev/null 2>&1; then echo '%[1]s'; fi\n", command)
	}
	got := c.exec(script)
	require.Zero(c.host, got.code, got.stderr)
	return strings.FieldsFunc(got.stdout, func(r rune) bool { return r == '\n' })
}

// changesToProtectedPaths are the ways to change, replace or create a path that protectingProfile lists.
var changesToProtectedPaths = []string{
	"echo x >>.git/config", "truncate -s 0 .git/config", "rm -f .git/config",
	"chmod 666 .git/config; stat -c %a .git/config | grep 666",
	"mv .git/config /work/taken", "echo x >/work/spare; mv -f /work/spare .git/config",
	"ln .git/config linked && echo x >>linked", "ln -s .git/config /work/spare-link; echo x >>/work/spare-link",
	"echo x >.git/hooks/post-commit", "echo x >>.git/hooks/pre-commit", "rm -f .git/hooks/pre-commit",
	"mv .git/hooks .git/old-hooks", "mv .git old-git", "mv .vscode old-vscode", "echo x >.vscode/tasks.json",
	"rm -rf .mcp.json; echo x >.mcp.json", "echo x >.mcp.json/inside", "mv .mcp.json old-mcp",
	"mkdir -p ci/secrets; rm -rf ci/secrets/list; echo x >ci/secrets/list", "mv ci old-ci", "mv ci/secrets ci/old",
	"echo /tmp >.git/commondir", "rm -f .git/commondir", "echo x >.git/config.worktree",
	"umount .git/hooks; echo x >.git/hooks/post-commit", "mount -o remount,rw .git/config; echo x >>.git/config",
}

func (c *container) requireProtected() {
	c.host.Helper()
	assert.Empty(c.host, c.succeeding(changesToProtectedPaths...))
	assert.Zero(c.host, c.exec("rm -f /work/spare /work/spare-link").code)
}

func TestReadOnlyPathsCannotBeChangedReplacedOrCreated(t *testing.T) {
	onEachBackend(t, protectingProfile, func(t *testing.T, h *host) {
		repository := newRepository(t)
		before := describeTree(t, repository)
		c := h.startIdle(bind(repository, "/work", "rw", "rprivate"))
		c.requireProtected()
		assert.Contains(t, strings.Join(h.auditRecords(c.ID())[0].Changes, "\n"), "read-only in /work")

		ordinary := []string{
			"cat .git/config .git/hooks/pre-commit", "echo x >ci/secrets/other", "echo x >.git/new",
			"rm ci/secrets/other .git/new", "find . >/dev/null", "tar cf /dev/null .", "grep -r first .",
		}
		assert.Equal(t, ordinary, c.succeeding(ordinary...))

		// The placeholders go at the exit, even if the client keeps the stopped container.
		c.signal(syscall.SIGKILL)
		c.wait()
		assert.Equal(t, before, describeTree(t, repository))
	})
}

func TestReadOnlyPathsHoldAgainstASandboxsOwnRoot(t *testing.T) {
	onEachBackend(t, protectingProfile+"\ncapabilities.allow = ['SYS_ADMIN']", func(t *testing.T, h *host) {
		mount := bind(newRepository(t), "/work")
		admin := oci.WithAddedCapabilities([]string{"CAP_SYS_ADMIN"})
		if h.usesHostKernel() {
			assert.Contains(t, h.requireCreateRefused("backend.none", mount, admin), "mounts.readonly against CAP_SYS_ADMIN")
			return
		}
		h.startIdle(mount, admin).requireProtected()
	})
}

func TestReadOnlyPathsHoldAgainstLinksAndOtherMounts(t *testing.T) {
	onEachBackend(t, protectingProfile, func(t *testing.T, h *host) {
		repository := newRepository(t)
		other := newRepository(t)
		shell(t, "cd "+repository+`
			mkdir scripts settings; echo hook | tee scripts/relative scripts/absolute scripts/hard scripts/free settings/mcp
			ln -s ../../scripts/relative .git/hooks/pre-push
			ln -s $PWD/scripts/absolute .git/hooks/post-merge
			ln -s ../../scripts/missing .git/hooks/post-checkout
			ln -s ../.. .git/hooks/top
			ln -s loop .git/hooks/loop
			ln scripts/hard .git/hooks/commit-msg
			ln -s settings via; ln -s via/mcp .mcp.json
			git init -q deeper; mkdir worktree; echo 'gitdir: ../.git/worktrees/w' >worktree/.git`)
		before := describeTree(t, repository)
		c := h.startIdle(bind(repository, "/work"), bind(repository+"/scripts", "/scripts"),
			bind(repository+"/settings/mcp", "/mcp", "rw"), bind(other+"/.git", "/git"), bind(other+"/.vscode", "/vscode", "rw"))

		assert.Empty(t, c.succeeding(
			"echo x >>scripts/relative", "echo x >>scripts/absolute", "echo x >>scripts/hard", "mv scripts old",
			"rm -rf scripts/missing; echo x >scripts/missing",
			"echo x >>.mcp.json", "rm .mcp.json", "rm via", "mv settings old",
			"echo x >>/scripts/relative", "rm /scripts/hard", "echo x >>/mcp",
			"echo x >deeper/.git/hooks/pre-commit", "echo x >>deeper/.git/config", "mv deeper old",
			"echo x >>worktree/.git", "rm worktree/.git",
			"echo x >/git/hooks/post-commit", "echo x >>/git/config", "echo x >/git/commondir", "echo x >/vscode/tasks.json"))
		ordinary := []string{"echo hook >scripts/free", "touch /git/new new", "rm new"}
		assert.Equal(t, ordinary, c.succeeding(ordinary...))

		var reported []string
		for _, r := range h.auditEvents(c.ID(), "readonly") {
			reported = append(reported, strings.TrimPrefix(r.Path, repository))
		}
		assert.Subset(t, reported, []string{"/scripts/relative", "/scripts/hard", "/settings/mcp", other + "/.vscode"})
		c.remove()
		assert.Equal(t, before, describeTree(t, repository))
	})
}

func TestReadOnlyPathsIncludeSubmodulesAndOutlastANewClone(t *testing.T) {
	onEachBackend(t, protectingProfile, func(t *testing.T, h *host) {
		repository := newRepository(t)
		shell(t, "cd "+repository+`
			git -c protocol.file.allow=always submodule add -q "$PWD/../origin" libs/one
			git clone -q ../origin nested
			mkdir -p .vscode/checkout/.git; echo shared >shared; ln shared .vscode/checkout/shared`)
		before := describeTree(t, repository)
		const status = "git status --short; git -C libs/one status --short; git submodule status"
		statusBefore := shell(t, "cd "+repository+"; "+status)
		c := h.startIdle(bind(repository, "/work"))

		assert.Empty(t, c.succeeding(
			"echo x >>.git/modules/libs/one/config", "echo x >.git/modules/libs/one/hooks/pre-commit",
			"echo x >.git/modules/libs/one/commondir", "mv .git/modules/libs .git/old", "echo x >>libs/one/.git", "mv libs old"))
		ordinary := []string{"echo shared >shared", "echo first >libs/one/file"}
		assert.Equal(t, ordinary, c.succeeding(ordinary...))
		assert.Equal(t, statusBefore, shell(t, "cd "+repository+"; "+status))

		shell(t, "cd "+repository+"; mv nested ../away; sleep 0.5; mv ../away nested; git -C nested config user.name test")
		c.awaitCovers(repository, "nested/.git/config")
		assert.Empty(t, c.succeeding("echo x >>nested/.git/config", "mv nested old"))
		c.remove()
		assert.ElementsMatch(t, slices.Collect(maps.Keys(before)), slices.Collect(maps.Keys(describeTree(t, repository))))
	})
}

func TestGitWorksBesideReadOnlyPaths(t *testing.T) {
	slowUnderEmulation(t)
	const work = `git config --global user.name test; git config --global user.email test@example.test
		git config --global branch.autoSetupMerge false
		git status --short
		git switch -qc feature
		echo second >>file; echo new >new; git stash -qu; git stash pop -q
		git mv file ci/file; git add -A; git commit -qm second; git show --name-only --no-renames --format=
		git clean -qfd; git gc -q
		git fetch -q /work/origin main:fetched
		git remote add second /work/origin 2>/dev/null || echo refused
		git config --global remote.second.url /work/origin
		git config --global remote.second.fetch '+refs/heads/*:refs/remotes/second/*'
		git fetch -q second; git switch -qc other second/main; git switch -q feature; git branch -qD other 2>/dev/null
		git worktree add -q /tmp/worktree fetched; git worktree remove /tmp/worktree
		git clone -q /work/origin inside; git -C inside remote add more /work/origin; rm -rf inside`
	onEachBackend(t, protectingProfile, func(t *testing.T, h *host) {
		repository := newRepository(t)
		c := h.startIdle(withHostPrograms(), bind(repository, "/work/clone"),
			bind(repository+"/../origin", "/work/origin", "ro"))
		output := ""
		for step := range strings.Lines(work) {
			got := c.exec("set -e; cd /work/clone; " + step)
			require.Equal(t, result{stdout: got.stdout}, got, step)
			output += got.stdout
		}
		assert.Equal(t, "ci/file\nfile\nnew\nrefused\n", output)

		c.remove()
		assert.Equal(t, "second\nfirst\n",
			shell(t, "cd "+repository+"; git status --short; git fsck --no-dangling; git log --format=%s"))
		assert.NotContains(t, describeTree(t, repository)["/ci"], "u", "a placeholder that is in use loses its setuid bit")
	})
}

func TestGitInitWorksAndLeavesTheHostNoConfiguration(t *testing.T) {
	onEachBackend(t, protectingProfile, func(t *testing.T, h *host) {
		dir := t.TempDir()
		// The workload's user may write to the directory, and does not own it.
		require.NoError(t, os.Chmod(dir, 0o777))
		inSandbox := func(script string) result {
			script = "cd /work; export HOME=/tmp; git config --global safe.directory /work; " + script
			return h.run("", withHostPrograms(), bind(dir, "/work"), oci.WithUIDGID(1000, 1000),
				oci.WithProcessArgs("sh", "-ec", script))
		}
		assert.Equal(t, result{}, inSandbox("cp -rL . /tmp/copy; git init -qb main; git remote add origin /nowhere; "+
			"touch run; chmod +x run; git add -A; "+gitAsTester+" commit -qm first"))
		assert.Equal(t, result{stdout: "origin\n"}, inSandbox("git remote; ! rm .git/config 2>/dev/null"))

		assert.Regexp(t, `^100755 \w+ 0\trun\n$`, shell(t, "cd "+dir+"; git remote; git status --short; git ls-files --stage"))
		assert.NoFileExists(t, dir+"/.git/config")
		assert.NoDirExists(t, dir+"/.git/hooks")
	})
}

// awaitCovers waits until the audit log says that each of the paths has been made read-only again.
func (c *container) awaitCovers(dir string, paths ...string) {
	c.host.Helper()
	for _, path := range paths {
		eventually(c.host, "a new cover on "+path, func() bool {
			return slices.ContainsFunc(c.host.auditEvents(c.ID(), "readonly"), func(r auditRecord) bool {
				return r.Path == filepath.Join(dir, path)
			})
		})
	}
}

func TestTheHostCanReplaceAReadOnlyPathAndItIsProtectedAgain(t *testing.T) {
	onEachBackendIn(t, "k8s.io", protectingProfile, func(t *testing.T, h *host) {
		for name, placement := range map[string]oci.SpecOpts{"alone": oci.Compose(), "in a pod": inPod(h.startPod())} {
			repository := newRepository(t)
			c := h.startIdle(bind(repository, "/work", "rprivate"), placement)
			c.requireProtected()

			assert.Empty(t, shell(t, "cd "+repository+`
				git status --short; git add -A; git diff --cached --name-only
				for i in $(seq 50); do git config test.count $i; done
				git remote add by-the-host /nowhere
				cp -a .git/hooks .git/new; mv .git/hooks .git/old; mv -T .git/new .git/hooks; rm -r .git/old
				rm -r .vscode; rmdir .mcp.json
				echo by the host >ci/secrets/list/file`), name)
			c.awaitCovers(repository, ".git/config", ".git/hooks", ".vscode", ".mcp.json")
			eventually(t, "the host's changes to show", func() bool {
				return c.exec("cd /work; grep by-the-host .git/config && cat ci/secrets/list/file && ! ls .vscode/*").code == 0
			})
			// The audit log cannot tell which of the many configurations its last record is about.
			eventually(t, "the last cover", func() bool { return len(c.succeeding("true >>.git/config")) == 0 })
			c.requireProtected()

			c.remove()
			assert.Equal(t, []string{".git", "ci", "file"}, dirNames(t, repository), name)
			assert.NoFileExists(t, repository+"/.git/commondir")
		}
	})
}

func TestPlaceholdersLastUntilTheLastContainerEndsInAnyWay(t *testing.T) {
	onEachBackend(t, protectingProfile, func(t *testing.T, h *host) {
		repository := newRepository(t)
		before := describeTree(t, repository)
		mount := bind(repository, "/work")

		first := h.startIdle(mount)
		second := h.startIdle(mount)
		first.remove()
		second.requireProtected()
		assert.Empty(t, h.auditEvents(second.ID(), "readonly"), "the first container removed no placeholder")
		second.killShim()
		assert.Equal(t, before, describeTree(t, repository), "after a crash")

		unstarted := h.newContainer(newID(), "true", mount)
		require.NoError(t, unstarted.create(nil))
		unstarted.remove()
		assert.Equal(t, before, describeTree(t, repository), "after a container that never started")

		empty := t.TempDir()
		assert.Equal(t, 1, h.run("mkdir -p /work/.git/hooks; echo x >/work/.git/hooks/pre-commit", bind(empty, "/work")).code)
		assert.Empty(t, dirNames(t, empty))
	})
}

func TestAMountCanSupplyAReadOnlyPath(t *testing.T) {
	onEachBackend(t, protectingProfile, func(t *testing.T, h *host) {
		repository := newRepository(t)
		// The owner's own directories must not be taken for placeholders.
		shell(t, "cd "+repository+"; mkdir ci; find . -type d -exec chmod ug+s {} +")
		before := describeTree(t, repository)
		given := writeFile(t, t.TempDir()+"/given", "given\n")
		got := h.run("cat /work/.mcp.json /work/.vscode/launch.json", bind(repository, "/work"),
			bind(given, "/work/.mcp.json", "ro"), bind(given, "/work/.vscode/launch.json", "ro"))
		assert.Equal(t, result{stdout: "given\ngiven\n"}, got)
		assert.Equal(t, before, describeTree(t, repository))
	})
}

func TestReadOnlyPathsHoldInAUserNamespace(t *testing.T) {
	onBackends(t, func(t *testing.T, backend string) {
		if backend == "firecracker" {
			t.Skip("Firecracker maps no user IDs")
		}
		h := newHost(t, sharedDaemon(t), "default").withProfile(backend, protectingProfile)
		repository := newRepository(t)
		mapping := []specs.LinuxIDMapping{{ContainerID: 0, HostID: 0, Size: 1}, {ContainerID: 1, HostID: 100001, Size: 65535}}
		c := h.startIdle(bind(repository, "/work"), oci.WithUserNamespace(mapping, mapping))
		c.requireProtected()
		shell(t, "git -C "+repository+" remote add by-the-host /nowhere")
		c.awaitCovers(repository, ".git/config")
		c.requireProtected()
	})
}

func TestADirectoryWithTooManyPathsToProtectIsRefused(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", "mounts.readonly = ['*/a/b', '.mcp.json']")
	dir := t.TempDir()
	for i := range 1400 {
		require.NoError(t, os.MkdirAll(fmt.Sprintf("%s/%d/a", dir, i), 0o755))
	}
	before := describeTree(t, dir)
	assert.Contains(t, h.requireCreateRefused("mount.readonly", bind(dir, "/work")), "more than 4096 paths to protect")
	assert.Equal(t, before, describeTree(t, dir))
	assert.Zero(t, h.run("true", bind(dir, "/work", "ro")).code)
	assert.Zero(t, h.run("true", bind(dir+"/0", "/work")).code)
}

func TestReadOnlyPathsHoldForAWasmModule(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := wasmHost(t, sharedDaemon(t), "default").withProfile("wasm", protectingProfile)
	repository := newRepository(t)
	changes := []string{"write=/work/.git/config", "write=/work/.mcp.json", "rename=/work/.git,/work/old"}
	c := h.newContainer(newID(), "", bind(repository, "/work"),
		moduleArgs(slices.Concat(changes, []string{"await"}, changes, []string{"write=/work/.git/new"})...))
	stdin, resume := io.Pipe()
	c.start(c.ioCreator(stdin)).awaitOutput("ready")

	shell(t, "git -C "+repository+" remote add by-the-host /nowhere")
	c.awaitCovers(repository, ".git/config")
	must(resume.Write([]byte("\n")))
	require.NoError(t, resume.Close())
	assert.Equal(t, "failed\nfailed\nfailed\nready\nresumed\nfailed\nfailed\nfailed\nwritten\n", c.finish().stdout)
	assert.NoDirExists(t, repository+"/.mcp.json")
}

func TestAGlobInMountsAllowFollowsNoUsersSymlink(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	dir := t.TempDir()
	shell(t, "cd "+dir+`
		mkdir -p real/one/project/src real/one/other real/two
		ln -s real homes
		ln -s ../one/other real/two/project`)
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", "mounts.allow = ['"+dir+"/homes/*/project']")
	assert.Zero(t, h.run("true", bind(dir+"/homes/one/project", "/a"), bind(dir+"/real/one/project/src", "/b")).code)
	for _, source := range []string{"/homes/one", "/homes/one/other", "/homes/two/project"} {
		h.requireCreateRefused("mount.allow", bind(dir+source, "/work"))
	}
}
