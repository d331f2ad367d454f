package front

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

const (
	defaultSocketDir = "/run/containerd/s"
	maxStdinSize     = 10 << 20
)

// start implements the start action: it starts a resident for the container, unless its pod already has one, and prints
// that resident's address. containerd parses stdout and stderr together, so nothing else may be printed on success.
func start(flags *invocation.Flags) error {
	input, err := io.ReadAll(io.LimitReader(os.Stdin, maxStdinSize))
	if err != nil {
		return fmt.Errorf("read stdin: %w", err)
	}
	params, hasBootstrap := parseBootstrap(input, flags)
	socket := socketPath(cmp.Or(params.socketDir, defaultSocketDir), flags)
	address := "unix://" + socket

	// The address is written before the socket exists, so that delete finds the socket whenever this process dies.
	if err := os.WriteFile(invocation.AddressFile, []byte(address), 0o600); err != nil {
		return err
	}
	if !invocation.Listening(socket) {
		if err := startResident(flags, params, socket); err != nil {
			removeErr := removeIfExists(socket)
			return errors.Join(err, removeErr)
		}
	}

	if !hasBootstrap {
		// containerd before 2.3 expects a bare address, and then uses version 2 of the task API.
		_, err = os.Stdout.WriteString(address)
		return err
	}
	quoted, _ := json.Marshal(address) // Marshalling a string cannot fail.
	_, err = fmt.Printf(`{"version":3,"address":%s,"protocol":"ttrpc"}`, quoted)
	return err
}

// socketPath returns the path of the resident's socket, which is the same for all containers of a pod.
func socketPath(dir string, flags *invocation.Flags) string {
	sum := sha256.Sum256([]byte(filepath.Join(flags.Address, flags.Namespace, sandboxID(flags))))
	return filepath.Join(dir, hex.EncodeToString(sum[:]))
}

// sandboxID returns the ID of the container's pod, or its own ID if it is not in a pod. The annotation is trusted only
// in CRI's namespace: elsewhere any client could set it, and so join another's sandbox.
func sandboxID(flags *invocation.Flags) string {
	if flags.Namespace != "k8s.io" {
		return flags.ID
	}

	// Errors are ignored here, because the resident refuses an unreadable spec with a better message.
	var spec struct{ Annotations map[string]string }
	if data, err := os.ReadFile("config.json"); err == nil {
		_ = json.Unmarshal(data, &spec)
	}

	pod := spec.Annotations["io.kubernetes.cri.sandbox-id"]
	if pod == "" || strings.Contains(pod, "/") {
		return flags.ID
	}
	return pod
}

// startResident starts a resident and does not wait for it. The resident inherits a socket that is already listening,
// so containerd can connect while it is still starting.
func startResident(flags *invocation.Flags, params bootstrapParams, socket string) error {
	resident, err := residentPath()
	if err != nil {
		return err
	}
	listener, err := listen(socket)
	if err != nil {
		return fmt.Errorf("listen on %s: %w", socket, err)
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()

	args := []string{
		resident,
		"-namespace", flags.Namespace,
		"-id", flags.ID,
		"-address", flags.Address,
		"-socket", socket,
		"-runtime", runtimeName(os.Args[0]),
	}
	if flags.Debug || params.debug {
		args = append(args, "-debug")
	}
	args = append(args, "serve")

	if params.ttrpcAddress != "" {
		if err := os.Setenv("TTRPC_ADDRESS", params.ttrpcAddress); err != nil {
			return err
		}
	}
	raiseOOMScore()

	_, err = syscall.ForkExec(resident, args, &syscall.ProcAttr{
		Env:   os.Environ(),
		Files: []uintptr{null.Fd(), null.Fd(), null.Fd(), invocation.ListenerFD: uintptr(listener)},
		Sys:   &syscall.SysProcAttr{Setpgid: true},
	})
	return err
}

// runtimeName returns the runtime that containerd runs the given binary for. For io.containerd.NAME.VERSION, it runs
// containerd-shim-NAME-VERSION.
func runtimeName(binary string) string {
	name, ok := strings.CutPrefix(filepath.Base(binary), "containerd-shim-")
	dash := strings.LastIndexByte(name, '-')
	if !ok || dash < 0 {
		return invocation.RuntimeName
	}
	return "io.containerd." + name[:dash] + "." + name[dash+1:]
}

// listen returns the descriptor of a Unix socket that listens at path, in place of any stale one.
func listen(path string) (int, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return 0, err
	}
	if err := removeIfExists(path); err != nil {
		return 0, err
	}

	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	// On Linux, bind(2) gives the file the mode of the socket's inode. Setting that first leaves no moment at which
	// other users could connect.
	if err := unix.Fchmod(fd, 0o600); err != nil {
		return 0, err
	}
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: path}); err != nil {
		return 0, err
	}
	return fd, unix.Listen(fd, unix.SOMAXCONN)
}

// raiseOOMScore adds one to the oom_score_adj that this process inherited from containerd. The resident inherits the
// result, so the OOM killer prefers it to containerd. Errors are ignored, because the write may be denied when
// containerd itself runs in a container.
func raiseOOMScore() {
	const (
		file     = "/proc/self/oom_score_adj"
		maxScore = 1000
	)
	text, _ := os.ReadFile(file)
	score, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err == nil && score < maxScore {
		_ = os.WriteFile(file, []byte(strconv.Itoa(score+1)), 0)
	}
}

func removeIfExists(path string) error {
	err := os.Remove(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}
