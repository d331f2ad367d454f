package vmm

import (
	"bytes"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// The test binary acts as bulkhead-vmm when it is run under that name.
func TestMain(m *testing.M) {
	if os.Args[0] == protocol.VMMProgram {
		os.Exit(Main())
	}
	os.Exit(m.Run())
}

func vmmCommand(command string, config []byte) *exec.Cmd {
	return &exec.Cmd{Path: "/proc/self/exe", Args: []string{protocol.VMMProgram, command}, Stdin: bytes.NewReader(config)}
}

func readSample(t *testing.T, release, name string) []byte {
	sample, err := os.ReadFile(filepath.Join("../internal/protocol/testdata", release, name))
	require.NoError(t, err)
	return sample
}

// fakeAPI stands in for Firecracker's API. It accepts every request.
type fakeAPI struct {
	// socket is an O_PATH descriptor, as the shim passes it.
	socket *os.File

	mu       sync.Mutex
	requests []string
	bodies   map[string]string
}

func startFakeAPI(t *testing.T) *fakeAPI {
	t.Chdir(t.TempDir()) // An absolute path could be too long for a socket.
	listener, err := net.Listen("unix", protocol.APISocket)
	require.NoError(t, err)
	socket, err := os.OpenFile(protocol.APISocket, unix.O_PATH, 0)
	require.NoError(t, err)

	api := &fakeAPI{socket: socket, bodies: map[string]string{}}
	server := &http.Server{Handler: api}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() {
		_ = server.Close()
		_ = socket.Close()
	})
	return api
}

func (api *fakeAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	api.mu.Lock()
	defer api.mu.Unlock()
	api.requests = append(api.requests, r.URL.Path)
	api.bodies[r.URL.Path] = string(body)
	w.WriteHeader(http.StatusNoContent)
}

func TestAShimOfEitherReleaseCanBootRestoreAndSnapshot(t *testing.T) {
	tests := []struct {
		command, sample string
		requests        []string
		// bodies holds a part of the body of some of the requests.
		bodies map[string]string
	}{
		{
			command: protocol.CommandBoot,
			sample:  "vmm-boot.json",
			requests: []string{
				"/machine-config", "/boot-source", "/drives/disk", "/vsock", "/network-interfaces/bulkhead0", "/actions",
			},
			bodies: map[string]string{
				"/machine-config": `"track_dirty_pages":true`,
				"/boot-source":    `"boot_args":"console=ttyS0 `,
			},
		},
		{
			command:  protocol.CommandBoot,
			sample:   "vmm-restore.json",
			requests: []string{"/snapshot/load"},
			bodies:   map[string]string{"/snapshot/load": `"snapshot_path":"snapshots/1/state"`},
		},
		{
			command:  protocol.CommandSnapshot,
			sample:   "vmm-snapshot.json",
			requests: []string{"/vm", "/snapshot/create", "/vm"},
			bodies:   map[string]string{"/snapshot/create": `"snapshot_type":"Diff"`, "/vm": `"Resumed"`},
		},
	}
	for _, release := range []string{"first-release", "current"} {
		for _, test := range tests {
			t.Run(release+"/"+test.sample, func(t *testing.T) {
				cmd := vmmCommand(test.command, readSample(t, release, test.sample))
				api := startFakeAPI(t)
				cmd.ExtraFiles = []*os.File{api.socket}
				output, err := cmd.CombinedOutput()
				require.NoError(t, err, "%s", output)

				api.mu.Lock()
				defer api.mu.Unlock()
				assert.Equal(t, test.requests, api.requests)
				for path, part := range test.bodies {
					assert.Contains(t, api.bodies[path], part)
				}
			})
		}
	}
}

func TestTheJailerFindsItsFilesMountedReadOnlyAndTheHostDoesNot(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root may create a mount namespace")
	}
	dir := t.TempDir()
	config := protocol.JailConfig{
		Jailer:      dir + "/jailer",
		Firecracker: "/bin/firecracker",
		Base:        dir,
		Root:        t.TempDir(),
		UID:         1234,
		Files:       map[string]string{protocol.KernelFile: dir + "/kernel", protocol.SnapshotDir: t.TempDir()},
	}
	jailer := "#!/bin/sh\ncd " + config.Root + `; /bin/cat vmlinux; echo >snapshots/new; echo "$@"`
	require.NoError(t, os.WriteFile(config.Jailer, []byte(jailer), 0o755))
	require.NoError(t, os.WriteFile(dir+"/kernel", []byte("the kernel\n"), 0o644))
	// The first release sends no version.
	message, err := json.Marshal(config)
	require.NoError(t, err)

	cmd := vmmCommand(protocol.CommandJail, message)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID}
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "the kernel\n")
	assert.Contains(t, string(output), "Read-only file system")
	assert.Contains(t, string(output), "--id vm --uid 1234 --gid 1234 --exec-file /bin/firecracker")
	assert.Contains(t, string(output), "-- --api-sock /api.sock")

	mountPoint, err := os.ReadFile(filepath.Join(config.Root, protocol.KernelFile))
	require.NoError(t, err)
	assert.Empty(t, mountPoint)
}

func TestWithoutAConfigNothingIsDone(t *testing.T) {
	for _, command := range []string{protocol.CommandJail, protocol.CommandBoot, protocol.CommandSnapshot, "unknown"} {
		output, err := vmmCommand(command, nil).CombinedOutput()
		require.Error(t, err, command)
		assert.Equal(t, "bulkhead-vmm: the shim runs this program\n", string(output), command)
	}
}
