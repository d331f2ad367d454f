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

const defaultSocketDir = "/run/containerd/s"

// start makes sure that a shim serves the container, and prints its address.
// containerd reads stdout and stderr as one, so nothing else may be printed.
func start(flags *invocation.Flags) error {
	const maxInput = 10 << 20
	input, err := io.ReadAll(io.LimitReader(os.Stdin, maxInput))
	if err != nil {
		return fmt.Errorf("read stdin: %w", err)
	}
	params, bootstrap := parseBootstrap(input, flags)
	sum := sha256.Sum256([]byte(filepath.Join(flags.Address, flags.Namespace, shimGroup(flags))))
	socket := filepath.Join(cmp.Or(params.socketDir, defaultSocketDir), hex.EncodeToString(sum[:]))
	address := "unix://" + socket

	// First, so that delete can find the socket whenever this process dies.
	if err := os.WriteFile(invocation.AddressFile, []byte(address), 0o600); err != nil {
		return err
	}
	if !invocation.Listening(socket) {
		if err := spawn(flags, params, socket); err != nil {
			return errors.Join(err, ignoreMissing(os.Remove(socket)))
		}
	}
	if !bootstrap {
		// Daemons before 2.3 take a bare address, and speak version 2 to it.
		_, err = os.Stdout.WriteString(address)
		return err
	}
	quoted, _ := json.Marshal(address)
	_, err = fmt.Printf(`{"version":3,"address":%s,"protocol":"ttrpc"}`, quoted)
	return err
}

// shimGroup returns the ID of the container whose shim this one shares. Only
// CRI's word counts: elsewhere anyone could ask to join another's sandbox.
func shimGroup(flags *invocation.Flags) string {
	if flags.Namespace != "k8s.io" {
		return flags.ID
	}
	// A spec that cannot be read is the resident's to refuse, in better words.
	var spec struct{ Annotations map[string]string }
	if data, err := os.ReadFile("config.json"); err == nil {
		_ = json.Unmarshal(data, &spec)
	}
	if pod := spec.Annotations["io.kubernetes.cri.sandbox-id"]; pod != "" && !strings.Contains(pod, "/") {
		return pod
	}
	return flags.ID
}

// spawn starts a resident shim. The socket already listens, so containerd can
// connect while the resident is still starting.
func spawn(flags *invocation.Flags, params bootstrapParams, socket string) error {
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
	args := []string{resident, "-namespace", flags.Namespace, "-id", flags.ID, "-address", flags.Address, "-socket", socket, "-runtime", runtimeName(os.Args[0])}
	if flags.Debug || params.debug {
		args = append(args, "-debug")
	}
	if params.ttrpcAddress != "" {
		if err := os.Setenv("TTRPC_ADDRESS", params.ttrpcAddress); err != nil {
			return err
		}
	}
	raiseOOMScore()
	_, err = syscall.ForkExec(resident, append(args, "serve"), &syscall.ProcAttr{
		Env:   os.Environ(),
		Files: []uintptr{null.Fd(), null.Fd(), null.Fd(), invocation.ListenerFD: uintptr(listener)},
		Sys:   &syscall.SysProcAttr{Setpgid: true},
	})
	return err
}

func listen(socket string) (int, error) {
	if err := errors.Join(os.MkdirAll(filepath.Dir(socket), 0o700), ignoreMissing(os.Remove(socket))); err != nil {
		return 0, err
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	// bind gives the file the socket's own mode, so it is never open to others.
	if err := errors.Join(unix.Fchmod(fd, 0o600), unix.Bind(fd, &unix.SockaddrUnix{Name: socket})); err != nil {
		return 0, err
	}
	return fd, unix.Listen(fd, unix.SOMAXCONN)
}

// raiseOOMScore makes the resident, which inherits it, a likelier victim than
// containerd by one point. A node inside a container may not allow that.
func raiseOOMScore() {
	const file, maxScore = "/proc/self/oom_score_adj", 1000
	text, _ := os.ReadFile(file)
	if score, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && score < maxScore {
		_ = os.WriteFile(file, []byte(strconv.Itoa(score+1)), 0)
	}
}

func ignoreMissing(err error) error {
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}
