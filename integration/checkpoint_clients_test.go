package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/core/leases"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const statefulImage = "stateful:latest"

// makeStatefulImage returns the archive of an image that has Python, and testdata/stateful.py as /stateful.py.
func makeStatefulImage(t *testing.T) string {
	archive := t.TempDir() + "/stateful.tar"
	shell(t, fmt.Sprintf(`root=%s; mkdir $root/python; cp -R %[2]s/bin %[2]s/usr $root/python; cp testdata/stateful.py $root
		./mkimage -n %s -a $root %s`, t.TempDir(), needPython(t), statefulImage, archive))
	return archive
}

// statefulAnswer is what testdata/stateful.py answers.
type statefulAnswer struct {
	Digest, Notes, Random, Address, Hostname, Site, Other string
	Answered                                              int
}

// askStateful has the server at an address append a word to its notes.
func askStateful(t testing.TB, address, word string) (answer statefulAnswer) {
	t.Helper()
	text := httpGet("http://" + address + ":8000/" + word)
	require.NoError(t, json.Unmarshal([]byte(text), &answer), text)
	return answer
}

// assignedAddress returns the address that the client has put in a container's /etc/hosts.
func (cli *client) assignedAddress(name string) string {
	cli.t.Helper()
	return strings.TrimSpace(cli.do("exec", name, "hostname", "-i"))
}

// restartWithEmptyRun does to containerd what a reboot would. The test must have a /run of its own.
func restartWithEmptyRun(t *testing.T, d *daemon) {
	d.stop(syscall.SIGTERM)
	require.NoError(t, unix.Unmount("/run", unix.MNT_DETACH))
	require.NoError(t, unix.Mount("tmpfs", "/run", "tmpfs", 0, "mode=755"))
	require.Empty(t, dirNames(t, "/run"))
	d.start(t)
}

func TestFiveForksOfAPythonProcessOutliveAReboot(t *testing.T) {
	needTaskTools(t)
	needBackend(t, "gvisor")
	archive := makeStatefulImage(t)

	t.Run("nerdctl", func(t *testing.T) {
		mountForTest(t, "tmpfs", "/run", "tmpfs", 0, "mode=755")
		forkAfterReboot(t, startNerdctl(t), "default", archive, func(*testing.T) []string { return []string{"nerdctl"} })
	})
	t.Run("docker", func(t *testing.T) {
		mountForTest(t, "tmpfs", "/run", "tmpfs", 0, "mode=755")
		d := ownDaemon(t, &daemon{program: "containerd"})
		forkAfterReboot(t, d, "moby", archive, func(t *testing.T) []string { return startDockerOn(t, d) })
	})
}

// forkAfterReboot saves a server, and forks it under a stricter policy. startClient returns the client's command line,
// which works until the given test ends.
func forkAfterReboot(t *testing.T, d *daemon, namespace, archive string, startClient func(*testing.T) []string) {
	store := filepath.Join(t.TempDir(), "checkpoints")
	boot := func(t *testing.T, allowed string) *client {
		newFakeInternet(t)
		command := startClient(t)
		h := newHost(t, d, namespace).withCheckpoints(fmt.Sprintf(
			"network = { egress = 'allowlist', allow = [%s], resolvers = [%q] }", allowed, resolverAddress))
		h.editPolicy(h.checkpointDir(), store)
		return &client{h.installPolicy(), t, command}
	}
	run := func(cli *client, name string, flags ...string) result {
		args := runOnBulkhead(append(flags, "-d", "--name", name, "--hostname", name, "--memory", "512m")...)
		return cli.try(nil, append(args, statefulImage, python, "/stateful.py")...)
	}

	var saved statefulAnswer
	require.True(t, t.Run("save", func(t *testing.T) {
		cli := boot(t, "'site.test', 'other.test'")
		cli.do("load", "-i", archive)
		t.Cleanup(func() { cli.do("rm", "-f", "original") })
		started := run(cli, "original")
		require.Zero(t, started.code, started.stderr)
		cli.awaitLog("original", "ready")
		saved = askStateful(t, cli.assignedAddress("original"), "original")
		require.Equal(t, "served\n", saved.Other)

		t.Log(cli.save("original", "warm", "--stop").stdout)
		assert.Equal(t, "137\n", cli.do("wait", "original"))
	}))

	restartWithEmptyRun(t, d)

	t.Run("fork", func(t *testing.T) {
		cli := boot(t, "'site.test'")
		forks := []string{"fork1", "fork2", "fork3", "fork4", "fork5"}
		t.Cleanup(func() { cli.do(append([]string{"rm", "-f"}, forks...)...) })
		inParallel(len(forks), len(forks), func(i int) {
			started := run(cli, forks[i], "--annotation", restoreAnnotation+"=warm")
			assert.Zero(t, started.code, started.stderr)
		})

		addresses, randoms := map[string]bool{}, map[string]bool{}
		for _, name := range forks {
			ownAddress := cli.assignedAddress(name)
			answer := askStateful(t, ownAddress, name)
			assert.Equal(t, statefulAnswer{
				Digest: saved.Digest, Answered: saved.Answered + 1, Notes: "warm original " + name, Random: answer.Random,
				Address: ownAddress, Hostname: name, Site: "served\n", Other: "failed",
			}, answer)
			addresses[answer.Address], randoms[answer.Random] = true, true

			id := strings.TrimSpace(cli.do("inspect", "-f", "{{.Id}}", name))
			eventually(t, "the record of the blocked name", func() bool {
				return slices.ContainsFunc(cli.auditEvents(id, "egress"), func(r auditRecord) bool {
					return r.Action == "blocked" && r.Name == "other.test"
				})
			})
		}
		assert.Len(t, addresses, len(forks))
		assert.Len(t, randoms, len(forks))
	})
}

func TestClientsSaveAndRestoreWithTheirOwnCommands(t *testing.T) {
	needClients(t)
	needBackend(t, "gvisor")
	t.Run("nerdctl", func(t *testing.T) {
		useOwnCommands(&client{newHost(t, startNerdctl(t), "default"), t, []string{"nerdctl"}})
	})
	t.Run("docker", func(t *testing.T) {
		d, docker := startDocker(t, "--experimental")
		useOwnCommands(&client{newHost(t, d, "moby"), t, docker})
	})
}

// collectGarbage waits for containerd's collector. Docker uploads a checkpoint to the content store for a restore, and fails
// with "already exists" if the copy from the save is still there.
func (h *host) collectGarbage() {
	lease := must(h.client.LeasesService().Create(h.ctx, leases.WithRandomID()))
	require.NoError(h, h.client.LeasesService().Delete(h.ctx, lease, leases.SynchronousDelete))
}

func useOwnCommands(cli *client) {
	t := cli.t
	cli.withCheckpoints("").installPolicy()
	name := cli.detach(countForever)
	token := cli.do("exec", name, "cat", "/token")

	cli.do("checkpoint", "create", "--leave-running", name, "first")
	require.Len(t, cli.savedNames(), 1)
	tickets := strings.Fields(shell(t, "find /var/lib -type f -path '*/first/*' -not -path '*/overlay2/*'"))
	require.Len(t, tickets, 1)
	assert.Equal(t, "bulkhead-ticket", filepath.Base(tickets[0]))
	t.Cleanup(func() { _ = os.RemoveAll(filepath.Dir(tickets[0])) })

	cli.do("exec", name, "rm", "/token")
	cli.do("kill", name)
	cli.do("wait", name)
	cli.collectGarbage()
	cli.do("start", "--checkpoint", "first", name)
	assert.Equal(t, token, cli.do("exec", name, "cat", "/token"))

	// A container with the annotation goes back to its checkpoint at each start.
	fork := newID()
	t.Cleanup(func() { cli.do("rm", "-f", fork) })
	cli.do(runArgs(countForever, "-d", "--name", fork, "--annotation", restoreAnnotation+"="+cli.savedNames()[0])...)
	cli.do("exec", fork, "rm", "/token")
	cli.do("restart", "-t", "0", fork)
	assert.Equal(t, token, cli.do("exec", fork, "cat", "/token"))
}
