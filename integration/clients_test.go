package integration

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// client is nerdctl, Docker or kubectl, as one test uses it.
type client struct {
	*host
	t       *testing.T
	command []string
}

// try runs a command that may fail.
func (cli *client) try(stdin io.Reader, args ...string) result {
	return runCommand(stdin, cli.command[0], slices.Concat(cli.command[1:], args)...)
}

// do returns the output of a command that must succeed.
func (cli *client) do(args ...string) string {
	cli.t.Helper()
	got := cli.try(nil, args...)
	require.Zero(cli.t, got.code, "%v: %s", args, got.stderr)
	return got.stdout
}

// runOnBulkhead returns the arguments of a run command that uses bulkhead, followed by args.
func runOnBulkhead(args ...string) []string {
	return append([]string{"run", "--runtime", runtimeName, "--cgroup-parent", cgroupRoot, "--pull", "never"}, args...)
}

// runArgs returns the arguments that run a shell script in the test image.
func runArgs(script string, flags ...string) []string {
	return append(runOnBulkhead(flags...), imageName, "sh", "-c", script)
}

// runOnce runs a script that must succeed with --rm, and returns its output.
func (cli *client) runOnce(script string, flags ...string) string {
	cli.t.Helper()
	return cli.do(runArgs(script, append(flags, "--rm")...)...)
}

// detach starts a container, and returns its name once it has printed ready.
func (cli *client) detach(script string, flags ...string) string {
	cli.t.Helper()
	name := newID()
	cli.t.Cleanup(func() { cli.do("rm", "-f", name) })
	cli.do(runArgs(script, append(flags, "-d", "--name", name)...)...)
	cli.awaitLog(name, "ready")
	return name
}

func (cli *client) awaitLog(name, text string) {
	cli.t.Helper()
	eventually(cli.t, "the log to have "+text, func() bool {
		return strings.Contains(cli.try(nil, "logs", name).stdout, text)
	})
}

func (cli *client) userNetwork() string {
	name := newID()
	cli.do("network", "create", name)
	cli.t.Cleanup(func() { cli.do("network", "rm", name) })
	return name
}

const (
	stoppable = "trap 'exit 7' TERM; " + runForever
	webServer = "mkdir /www; echo served >/www/index.html; httpd -p 8080 -h /www; " + stoppable
)

// clientStories are the rows of the table in docs/support.md.
var clientStories = []struct {
	name string
	run  func(t *testing.T, cli *client)
}{
	{"run", func(t *testing.T, cli *client) {
		got := cli.try(strings.NewReader("in\n"), runArgs("cat; echo err >&2; exit 5", "--rm", "-i")...)
		assert.Contains(t, got.stderr, "err\n") // nerdctl may add a warning.
		assert.Equal(t, result{"in\n", got.stderr, 5}, got)
		assert.Contains(t, readFile(cli.auditLog), `"backend":"`+cli.backend)
	}},
	{"refusal", func(t *testing.T, cli *client) {
		assert.Contains(t, cli.try(nil, runArgs("true", "--rm", "-v", "/etc:/host")...).stderr,
			"refused [mount.protected]: ")
	}},
	{"terminal", func(t *testing.T, cli *client) {
		args := runArgs("'test -t 0 && echo a terminal; exit 4'", "--rm", "-it")
		line := strings.Join(slices.Concat(cli.command, args), " ")
		input, keepOpen, err := os.Pipe()
		require.NoError(t, err)
		defer input.Close()
		defer keepOpen.Close()
		got := runCommand(input, "script", "-qec", line, "/dev/null")
		assert.Contains(t, got.stdout, "a terminal\r")
		assert.Equal(t, 4, got.code)
	}},
	{"detach, logs, exec and stats", func(t *testing.T, cli *client) {
		name := cli.detach(stoppable)
		got := cli.try(strings.NewReader("in\n"), "exec", "-i", name, "sh", "-c", "cat; exit 3")
		assert.Equal(t, "in\n", got.stdout)
		assert.True(t, got.code == 3 || strings.Contains(got.stderr, "exit code 3"), got) // nerdctl only prints the code.
		// nerdctl prints zeros if no answer has come within its short wait.
		eventually(t, "stats to show memory in use", func() bool {
			usage := cli.do("stats", "--no-stream", "--format", "{{.MemUsage}}", name)
			return regexp.MustCompile(`^[0-9.]*[1-9][0-9.]*[KM]iB /`).MatchString(usage)
		})

		// A log must be whole, although nerdctl's logger stops reading when it hears of the exit.
		name = cli.detach(fmt.Sprintf("echo ready; sleep 0.3; seq %d; echo the end", scaled(10_000, 10)))
		assert.Equal(t, "0\n", cli.do("wait", name))
		cli.awaitLog(name, "the end\n")
	}},
	{"binds and volumes", func(t *testing.T, cli *client) {
		dir, volume := t.TempDir(), newID()
		t.Cleanup(func() { cli.do("volume", "rm", volume) })
		writeFile(t, dir+"/in", "from the host\n")
		cli.runOnce("cp /work/in /volume/kept; echo out >/work/out", "-v", dir+":/work", "-v", volume+":/volume")
		assert.Equal(t, "out\n", readFile(dir+"/out"))
		assert.Equal(t, "from the host\n",
			cli.runOnce("! touch /volume/new 2>/dev/null && cat /volume/kept", "-v", volume+":/volume:ro"))
	}},
	{"published ports", func(t *testing.T, cli *client) {
		cli.detach(webServer, "-p", "18080:8080")
		assert.Equal(t, "served\n", httpGet("http://127.0.0.1:18080/"))
	}},
	{"user networks and their DNS", func(t *testing.T, cli *client) {
		network := cli.userNetwork()
		server := cli.detach(webServer, "--network", network)
		assert.Equal(t, "served\n", cli.runOnce("wget -qO- http://"+server+":8080/", "--network", network))
	}},
	{"egress rules", func(t *testing.T, cli *client) {
		newFakeInternet(t)
		writeFile(t, "/etc/resolv.conf", "nameserver "+resolverAddress+"\n")
		defer writeFile(t, "/etc/resolv.conf", "")
		flags := []string{"--network", cli.userNetwork()}
		const both = "wget -qO- http://site.test/; wget -qO- http://other.test/ 2>/dev/null || echo blocked"
		assert.Equal(t, "served\nserved\n", cli.runOnce(both, flags...))
		cli.withProfile(cli.backend, "network.egress = 'allowlist'\nnetwork.allow = ['site.test']").installPolicy()
		assert.Equal(t, "served\nblocked\n", cli.runOnce(both, flags...))
		cli.detach(webServer, "-p", "18081:8080")
		assert.Equal(t, "served\n", httpGet("http://127.0.0.1:18081/"))
	}},
	{"secrets", secretThroughClient},
	{"audit by name, after removal", auditByNameThroughClient},
	{"limits", func(t *testing.T, cli *client) {
		flags := []string{"--rm", "--memory", "128m", "--memory-swap", "128m", "--cpus", "1", "--pids-limit", "200"}
		got := cli.try(nil, runArgs("exec dd if=/dev/zero of=/dev/null bs=400M count=1", flags...)...)
		assert.Equal(t, 137, got.code, got.stderr)
	}},
	{"init and user", func(t *testing.T, cli *client) {
		flags := []string{"--init", "--user", "1000:1000"}
		if cli.command[0] == "nerdctl" {
			flags = append(flags, "--init-binary", toolsDir+"/docker-init")
		}
		assert.Regexp(t, `^uid=1000\S* gid=1000.*\ndocker-init\n$`, cli.runOnce("id; cat /proc/1/comm", flags...))
	}},
	{"stop and start", func(t *testing.T, cli *client) {
		name := cli.detach("echo run >>/runs; " + stoppable)
		cli.do("stop", "-t", "100", name)
		assert.Equal(t, "7\n", cli.do("inspect", "--format", "{{.State.ExitCode}}", name))
		cli.do("start", name)
		cli.awaitLog(name, "ready\nready")
		assert.Equal(t, "run\nrun\n", cli.do("exec", name, "cat", "/runs"))
	}},
	{"restart policies", func(_ *testing.T, cli *client) {
		cli.detach("[ -e /failed ] || { touch /failed; exit 1; }; "+stoppable, "--restart", "on-failure")
	}},
	{"cp and commit, when stopped", func(_ *testing.T, cli *client) {
		name := cli.detach("cat /given 2>/dev/null; echo made >/made; " + stoppable)
		cli.do("stop", "-t", "100", name)
		cli.copyAndCommit(name)
		cli.do("start", name)
		cli.awaitLog(name, "given")
	}},
	{"cp and commit, while running", func(t *testing.T, cli *client) {
		if cli.backend == "firecracker" {
			t.Skip("docs/support.md lists it as unsupported")
		}
		name := cli.detach("echo made >/made; " + stoppable)
		if cli.backend == "gvisor" && cli.command[0] == "nerdctl" {
			file := writeFile(t, t.TempDir()+"/file", "given\n")
			assert.Contains(t, cli.try(nil, "cp", file, name+":/given").stderr, "unable to copy")
			assert.Contains(t, cli.try(nil, "cp", name+":/made", file).stderr, "unable to copy")
			cli.commitAndCheck(name)
			return
		}
		cli.copyAndCommit(name)
		assert.Equal(t, "given\n", cli.do("exec", name, "cat", "/given"))
	}},
	{"cp over what a running container has read", func(t *testing.T, cli *client) {
		if cli.backend == "firecracker" || cli.backend == "gvisor" && cli.command[0] == "nerdctl" {
			t.Skip("docs/support.md lists it as unsupported")
		}
		cli.withProfile(cli.backend, "rootfs = 'shared'").installPolicy()
		name := cli.detach("echo old >/tmp/read; cat /tmp/read /missing; " + stoppable)
		file := writeFile(t, t.TempDir()+"/file", "newer\n")
		cli.do("cp", file, name+":/tmp/read")
		cli.do("cp", file, name+":/missing")
		assert.Equal(t, "newer\nnewer\n", cli.do("exec", name, "sh", "-c", "cat /tmp/read /missing; echo more >>/missing"))
		cli.do("cp", name+":/missing", file)
		assert.Equal(t, "newer\nmore\n", readFile(file))
	}},
	{"a published port under an empty allow-list", func(t *testing.T, cli *client) {
		cli.withProfile(cli.backend, "network.egress = 'allowlist'").installPolicy()
		cli.detach(webServer, "-p", "18082:8080")
		reply := runCommand(nil, "curl", "--noproxy", "*", "-sm", "2", "http://127.0.0.1:18082/")
		assert.Positive(t, reply.code, reply.stdout)
		assert.Contains(t, readFile(cli.auditLog), "no published port can be reached either; to connect it, add an entry")

		cli.withProfile(cli.backend, "network.egress = 'allowlist'\nnetwork.allow = ['site.test']").installPolicy()
		cli.detach(webServer, "-p", "18083:8080")
		assert.Equal(t, "served\n", httpGet("http://127.0.0.1:18083/"))
	}},
}

func (cli *client) copyAndCommit(name string) {
	dir := cli.t.TempDir()
	cli.do("cp", name+":/made", dir+"/made")
	assert.Equal(cli.t, "made\n", readFile(dir+"/made"))
	cli.do("cp", writeFile(cli.t, dir+"/given", "given\n"), name+":/given")
	cli.commitAndCheck(name)
}

func (cli *client) commitAndCheck(name string) {
	image := "example.test/committed:" + name
	cli.do("commit", name, image)
	assert.Equal(cli.t, "made\n", cli.do(runOnBulkhead("--rm", image, "cat", "/made")...))
}

func runClientStories(t *testing.T, d *daemon, namespace string, commandLine ...string) {
	builtInBackendsOnly(t)
	onBackends(t, func(t *testing.T, backend string) {
		for _, story := range clientStories {
			t.Run(story.name, func(t *testing.T) {
				story.run(t, &client{newHost(t, d, namespace).withProfile(backend, "").installPolicy(), t, commandLine})
			})
		}
	})
}

// startNerdctl starts a containerd, and configures nerdctl to use it.
func startNerdctl(t *testing.T) *daemon {
	d := ownDaemon(t, &daemon{program: "containerd", metrics: metricsAddress})
	writeFile(t, "/etc/nerdctl/nerdctl.toml",
		fmt.Sprintf("address = %q\ncni_path = '/usr/lib/cni'\ncgroup_manager = 'cgroupfs'\n", d.socket()))
	return d
}

func TestClientNerdctl(t *testing.T) {
	needClients(t)
	runClientStories(t, startNerdctl(t), "default", "nerdctl")
}

// startDocker starts a containerd and a dockerd, and returns the client's command line.
func startDocker(t *testing.T, flags ...string) (*daemon, []string) {
	d := ownDaemon(t, &daemon{program: "containerd", metrics: metricsAddress})
	return d, startDockerOn(t, d, flags...)
}

// startDockerOn starts a dockerd that uses d, and returns the client's command line.
func startDockerOn(t *testing.T, d *daemon, flags ...string) []string {
	writeFile(t, "/etc/docker/daemon.json", readFile("../contrib/docker/daemon.json"))
	runInBackground(t, "dockerd", append(flags, "--containerd", d.socket(), "--userland-proxy=false",
		"--cgroup-parent", cgroupRoot, "--exec-opt", "native.cgroupdriver=cgroupfs")...)
	docker := []string{"docker", "--config", t.TempDir()}
	eventually(t, "dockerd", func() bool {
		return runCommand(nil, docker[0], append(docker[1:], "load", "-i", imageArchive)...).code == 0
	})
	return docker
}

func TestClientDocker(t *testing.T) {
	needClients(t)
	d, docker := startDocker(t)
	runClientStories(t, d, "moby", docker...)
}
