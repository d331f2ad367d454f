package integration

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// withEachClient runs a subtest with Docker, and one with nerdctl. It gives each the daemon, its namespace and its
// command line.
func withEachClient(t *testing.T, test func(t *testing.T, d *daemon, namespace string, command []string)) {
	t.Run("docker", func(t *testing.T) {
		d, docker := startDocker(t)
		test(t, d, "moby", docker)
	})
	t.Run("nerdctl", func(t *testing.T) {
		// nerdctl names a container's parent cgroup after the namespace, so this keeps it under the test run's own.
		namespace := strings.TrimPrefix(cgroupRoot, "/")
		t.Setenv("CONTAINERD_NAMESPACE", namespace)
		test(t, startNerdctl(t), namespace, []string{"nerdctl"})
	})
}

// publishGreeter makes a flat repository with the package greeter, which has a program and adds a user when it is installed.
func (inet *fakeInternet) publishGreeter(t *testing.T) {
	const control = "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n"
	source := t.TempDir()
	writeFile(t, source+"/DEBIAN/control", control)
	writeScript(t, source+"/DEBIAN/postinst", "useradd --system greeter")
	writeScript(t, source+"/usr/bin/greet", "echo hello from $(id -un greeter)")
	writeFile(t, inet.files+"/apt/Packages", control)
	shell(t, "cd "+inet.files+"/apt; chmod 755 "+source+"; dpkg-deb -Zgzip --build "+source+` greeter.deb
		printf 'Filename: greeter.deb\nSize: %s\nSHA256: %.64s\n' $(wc -c <greeter.deb) "$(sha256sum greeter.deb)" >>Packages`)
}

// addDeveloper does what the Dockerfile of a development image does.
const addDeveloper = `useradd --uid 1000 --create-home dev
	echo 'dev ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/dev
	echo 'deb [trusted=yes] http://site.test/apt ./' >/etc/apt/sources.list`

var developersSteps = []struct{ script, stdout string }{
	{"id -un; sudo id -un", "dev\nroot\n"},
	{"sudo apt-get update >&2; sudo apt-get install -y greeter >&2; greet", "hello from greeter\n"},
	{"python3 -m venv .venv; .venv/bin/pip install -q -i https://site.test/simple tool; .venv/bin/pip freeze", "tool==1.0\n"},
	{"npm install --no-audit --registry https://site.test/npm/ tool >&2; cat node_modules/tool/README", "installed\n"},
	{`git pull -q https://site.test/git/repo; git switch -qc work; git add package.json
		git -c user.name=dev -c user.email=dev@example.test commit -qm second
		git gc -q; git log --format=%s`, "second\nfirst\n"},
}

func TestAUserInstallsPackagesOnDebianAndCommitsThem(t *testing.T) {
	needTaskTools(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	inet.publishGreeter(t)
	inet.publishNpmPackage(t)
	inet.api.becomeTheInternet(t)
	ca := writeFile(t, t.TempDir()+"/ca.pem", readFile(inet.files+"/ca.pem"))

	withEachClient(t, func(t *testing.T, d *daemon, namespace string, command []string) {
		(&client{t: t, command: command}).do("load", "-i", toolsDir+"/debian-dev.tar")

		onBackends(t, func(t *testing.T, backend string) {
			const profile = "setuid = true\nnetwork.egress = 'allowlist'\nnetwork.allow = ['site.test', 'files.wild.test']"
			cli := &client{newHost(t, d, namespace).withProfile(backend, profile).installPolicy(), t, command}
			repository, name := t.TempDir(), newID()
			shell(t, "git init -q "+repository+"; chown -R 1000:1000 "+repository)

			t.Cleanup(func() { cli.do("rm", "-f", name) })
			cli.do(runOnBulkhead("-d", "--name", name, "--user", "1000:1000", "-v", repository+":/work", "-w", "/work",
				"-v", ca+":/ca.pem:ro", "-e", "PIP_CERT=/ca.pem", "-e", "NODE_EXTRA_CA_CERTS=/ca.pem",
				"-e", "GIT_SSL_CAINFO=/ca.pem", "-e", "HOME=/home/dev", "debian-dev", "sh", "-c", stoppable)...)
			cli.do("exec", "--user", "0:0", name, "sh", "-ec", addDeveloper)
			for _, step := range developersSteps {
				require.Equal(t, step.stdout, cli.do("exec", name, "sh", "-ec", step.script), step.script)
			}

			assert.Empty(t, shell(t, "find "+repository+" ! -uid 1000"), "the user owns what they made")
			assert.Equal(t, "installed\n", readFile(repository+"/node_modules/tool/README"))
			assert.Equal(t, "ref: refs/heads/work\n", readFile(repository+"/.git/HEAD"))

			// Firecracker saves the root filesystem only when the container exits.
			if backend == "firecracker" {
				cli.do("stop", "-t", "100", name)
			}
			committed := "example.test/committed:" + name
			cli.do("commit", name, committed)
			assert.Equal(t, "hello from greeter\ninstalled", cli.do(runOnBulkhead("--rm", committed,
				"sh", "-ec", "greet; dpkg-query -W -f '${db:Status-Status}' greeter")...))
			assert.Contains(t, readFile(cli.auditLog), `"backend":"`+backend)
		})
	})
}
