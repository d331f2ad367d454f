package integration

import (
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var clientsFlag = flag.Bool("clients", false, "run the tests that need nerdctl, Docker, Kubernetes, critest or the packages")

func needClients(t *testing.T) {
	if !*clientsFlag {
		t.Skip("make test-clients and make test-cri run it, since it needs more to be built")
	}
}

// background runs a daemon until the test ends, and shows the end of its log if that fails.
func background(t *testing.T, name string, args ...string) {
	log := must(os.CreateTemp("", "log"))
	cmd := exec.Command(name, args...)
	cmd.Stdout, cmd.Stderr = log, log
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_, _, _ = cmd.Process.Signal(syscall.SIGTERM), cmd.Wait(), log.Close()
		if text := read(log.Name()); t.Failed() {
			t.Logf("the end of the log of %s:\n%s", filepath.Base(name), text[max(0, len(text)-2500):])
		}
	})
}

// client is nerdctl or Docker, as one story uses it.
type client struct {
	*node
	t       *testing.T
	command []string
}

func (c *client) try(stdin io.Reader, args ...string) result {
	return command(stdin, c.command[0], slices.Concat(c.command[1:], args)...)
}

// do returns the output of a command that must succeed.
func (c *client) do(args ...string) string {
	c.t.Helper()
	got := c.try(nil, args...)
	require.Zero(c.t, got.code, "%v: %s", args, got.stderr)
	return got.stdout
}

func runArgs(script string, flags ...string) []string {
	return slices.Concat([]string{"run", "--runtime", runtimeName, "--cgroup-parent", cgroupRoot, "--pull", "never"}, flags, []string{imageName, "sh", "-c", script})
}

func (c *client) once(script string, flags ...string) string {
	c.t.Helper()
	return c.do(runArgs(script, append(flags, "--rm")...)...)
}

// detach starts a container, and returns its name once it has printed ready.
func (c *client) detach(script string, flags ...string) string {
	c.t.Helper()
	name := newID()
	c.t.Cleanup(func() { c.do("rm", "-f", name) })
	c.do(runArgs(script, append(flags, "-d", "--name", name)...)...)
	c.awaitLog(name, "ready")
	return name
}

func (c *client) awaitLog(name, text string) {
	c.t.Helper()
	eventually(c.t, "the log to have "+text, func() bool { return strings.Contains(c.try(nil, "logs", name).stdout, text) })
}

func (c *client) userNetwork() string {
	name := newID()
	c.do("network", "create", name)
	c.t.Cleanup(func() { c.do("network", "rm", name) })
	return name
}

func fetch(url string) string {
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: patience}).Get(url)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return string(body)
}

const (
	stoppable = "trap 'exit 7' TERM; " + forever
	webServer = "mkdir /www; echo served >/www/index.html; httpd -p 8080 -h /www; " + stoppable
)

// clientStories are the rows of the table in docs/support.md.
var clientStories = []struct {
	name string
	tell func(t *testing.T, c *client)
}{
	{"run", func(t *testing.T, c *client) {
		got := c.try(strings.NewReader("in\n"), runArgs("cat; echo err >&2; exit 5", "--rm", "-i")...)
		assert.Contains(t, got.stderr, "err\n") // nerdctl may add a warning
		assert.Equal(t, result{"in\n", got.stderr, 5}, got)
		assert.Contains(t, read(c.auditLog), `"backend":"`+c.backend)
	}},
	{"refusal", func(t *testing.T, c *client) {
		assert.Contains(t, c.try(nil, runArgs("true", "--rm", "-v", "/etc:/host")...).stderr, "refused [mount.protected]: ")
	}},
	{"terminal", func(t *testing.T, c *client) {
		line := strings.Join(slices.Concat(c.command, runArgs("'test -t 0 && echo a terminal; exit 4'", "--rm", "-it")), " ")
		input, keepOpen, err := os.Pipe()
		require.NoError(t, err)
		defer input.Close()
		defer keepOpen.Close()
		got := command(input, "script", "-qec", line, "/dev/null")
		assert.Contains(t, got.stdout, "a terminal\r")
		assert.Equal(t, 4, got.code)
	}},
	{"detach, logs, exec and stats", func(t *testing.T, c *client) {
		name := c.detach(stoppable)
		got := c.try(strings.NewReader("in\n"), "exec", "-i", name, "sh", "-c", "cat; exit 3")
		assert.Equal(t, "in\n", got.stdout)
		assert.True(t, got.code == 3 || strings.Contains(got.stderr, "exit code 3"), got) // nerdctl only prints it
		// nerdctl prints zeros if no answer has come within its short wait.
		eventually(t, "stats to show memory in use", func() bool {
			return regexp.MustCompile(`^[0-9.]*[1-9][0-9.]*[KM]iB /`).MatchString(c.do("stats", "--no-stream", "--format", "{{.MemUsage}}", name))
		})
	}},
	{"binds and volumes", func(t *testing.T, c *client) {
		dir, volume := t.TempDir(), newID()
		t.Cleanup(func() { c.do("volume", "rm", volume) })
		write(t, dir+"/in", "from the node\n")
		c.once("cp /work/in /volume/kept; echo out >/work/out", "-v", dir+":/work", "-v", volume+":/volume")
		assert.Equal(t, "out\n", read(dir+"/out"))
		assert.Equal(t, "from the node\n", c.once("! touch /volume/new 2>/dev/null && cat /volume/kept", "-v", volume+":/volume:ro"))
	}},
	{"published ports", func(t *testing.T, c *client) {
		c.detach(webServer, "-p", "18080:8080")
		assert.Equal(t, "served\n", fetch("http://127.0.0.1:18080/"))
	}},
	{"user networks and their DNS", func(t *testing.T, c *client) {
		network := c.userNetwork()
		server := c.detach(webServer, "--network", network)
		assert.Equal(t, "served\n", c.once("wget -qO- http://"+server+":8080/", "--network", network))
	}},
	{"egress rules", func(t *testing.T, c *client) {
		newInternet(t)
		write(t, "/etc/resolv.conf", "nameserver "+resolverAddress+"\n")
		defer write(t, "/etc/resolv.conf", "")
		flags := []string{"--network", c.userNetwork()}
		const both = "wget -qO- http://site.test/; wget -qO- http://other.test/ 2>/dev/null || echo blocked"
		assert.Equal(t, "served\nserved\n", c.once(both, flags...))
		c.withProfile(c.backend, "network.egress = 'allowlist'\nnetwork.allow = ['site.test']").asNodePolicy()
		assert.Equal(t, "served\nblocked\n", c.once(both, flags...))
		c.detach(webServer, "-p", "18081:8080")
		assert.Equal(t, "served\n", fetch("http://127.0.0.1:18081/"))
	}},
	{"limits", func(t *testing.T, c *client) {
		got := c.try(nil, runArgs("exec dd if=/dev/zero of=/dev/null bs=400M count=1", "--rm", "--memory", "128m", "--memory-swap", "128m", "--cpus", "1", "--pids-limit", "200")...)
		assert.Equal(t, 137, got.code, got.stderr)
	}},
	{"init and user", func(t *testing.T, c *client) {
		flags := []string{"--init", "--user", "1000:1000"}
		if c.command[0] == "nerdctl" {
			flags = append(flags, "--init-binary", toolsDir+"/docker-init")
		}
		assert.Regexp(t, `^uid=1000\S* gid=1000.*\ndocker-init\n$`, c.once("id; cat /proc/1/comm", flags...))
	}},
	{"stop and start", func(t *testing.T, c *client) {
		name := c.detach("echo run >>/runs; " + stoppable)
		c.do("stop", "-t", "100", name)
		assert.Equal(t, "7\n", c.do("inspect", "--format", "{{.State.ExitCode}}", name))
		c.do("start", name)
		c.awaitLog(name, "ready\nready")
		assert.Equal(t, "run\nrun\n", c.do("exec", name, "cat", "/runs"))
	}},
	{"restart policies", func(_ *testing.T, c *client) {
		c.detach("[ -e /failed ] || { touch /failed; exit 1; }; "+stoppable, "--restart", "on-failure")
	}},
	{"cp and commit, when stopped", func(_ *testing.T, c *client) {
		name := c.detach("cat /given 2>/dev/null; echo made >/made; " + stoppable)
		c.do("stop", "-t", "100", name)
		c.copyAndCommit(name)
		c.do("start", name)
		c.awaitLog(name, "given")
	}},
	{"cp and commit, while running", func(t *testing.T, c *client) {
		if c.backend == "firecracker" || c.backend == "gvisor" && c.command[0] == "nerdctl" {
			t.Skip("docs/support.md lists it as unsupported")
		}
		name := c.detach("echo made >/made; " + stoppable)
		c.copyAndCommit(name)
		assert.Equal(t, "given\n", c.do("exec", name, "cat", "/given"))
	}},
}

func (c *client) copyAndCommit(name string) {
	dir, image := c.t.TempDir(), "example.test/committed:"+name
	c.do("cp", name+":/made", dir+"/made")
	assert.Equal(c.t, "made\n", read(dir+"/made"))
	c.do("cp", write(c.t, dir+"/given", "given\n"), name+":/given")
	c.do("commit", name, image)
	assert.Equal(c.t, "made\n", c.do("run", "--rm", "--runtime", runtimeName, "--cgroup-parent", cgroupRoot, "--pull", "never", image, "cat", "/made"))
}

// asNodePolicy makes the node's policy the one that a shim finds by itself.
func (n *node) asNodePolicy() *node {
	write(n, "/etc/bulkhead/policy.toml", read(n.policy))
	n.Cleanup(func() { _ = os.Remove("/etc/bulkhead/policy.toml") })
	return n
}

func tellClientStories(t *testing.T, d *daemon, namespace string, commandLine ...string) {
	onBackends(t, func(t *testing.T, backend string) {
		for _, story := range clientStories {
			t.Run(story.name, func(t *testing.T) {
				story.tell(t, &client{newNode(t, d, namespace).withProfile(backend, "").asNodePolicy(), t, commandLine})
			})
		}
	})
}

// startNerdctl starts a containerd, and configures nerdctl to use it.
func startNerdctl(t *testing.T) *daemon {
	needClients(t)
	d := ownDaemon(t, &daemon{program: "containerd", metrics: metricsAddress})
	write(t, "/etc/nerdctl/nerdctl.toml", fmt.Sprintf("address = %q\ncni_path = '/usr/lib/cni'\ncgroup_manager = 'cgroupfs'\n", d.socket()))
	return d
}

func TestClientNerdctl(t *testing.T) {
	tellClientStories(t, startNerdctl(t), "default", "nerdctl")
}

// startDocker starts a containerd and a dockerd, and returns the client's command line.
func startDocker(t *testing.T) (*daemon, []string) {
	needClients(t)
	d := ownDaemon(t, &daemon{program: "containerd", metrics: metricsAddress})
	write(t, "/etc/docker/daemon.json", read("../contrib/docker/daemon.json"))
	background(t, "dockerd", "--containerd", d.socket(), "--userland-proxy=false", "--cgroup-parent", cgroupRoot, "--exec-opt", "native.cgroupdriver=cgroupfs")
	docker := []string{"docker", "--config", t.TempDir()}
	eventually(t, "dockerd", func() bool {
		return command(nil, docker[0], append(docker[1:], "load", "-i", imageArchive)...).code == 0
	})
	return d, docker
}

func TestClientDocker(t *testing.T) {
	d, docker := startDocker(t)
	tellClientStories(t, d, "moby", docker...)
}
