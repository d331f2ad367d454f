package front

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// cleanUp implements the delete action. A shim that exited in an orderly way has removed the container's record from
// the bundle, and then nothing is left but perhaps its socket.
func cleanUp(flags *invocation.Flags) error {
	_, err := os.Lstat(filepath.Join(flags.Bundle, invocation.RecordFile))
	if !errors.Is(err, fs.ErrNotExist) {
		return cleanUpInResident()
	}

	invocation.RemoveDeadSocket(flags.Bundle)
	_, err = os.Stdout.Write(encodeDeleteResponse(time.Now()))
	return err
}

// cleanUpInResident runs the resident with this process's arguments, and waits for it. It forks instead of calling
// execResident because containerd kills this process after 5 s, and a busy host can take longer to stop a sandbox.
func cleanUpInResident() error {
	resident, err := residentPath()
	if err != nil {
		return err
	}
	pid, err := syscall.ForkExec(resident, append([]string{resident}, os.Args[1:]...), &syscall.ProcAttr{
		Env:   os.Environ(),
		Files: []uintptr{0, 1, 2},
		Sys:   &syscall.SysProcAttr{Setpgid: true},
	})
	if err != nil {
		return err
	}

	var status syscall.WaitStatus
	_, err = syscall.Wait4(pid, &status, 0, nil)
	if err != nil || status != 0 {
		return errors.Join(errors.New("the clean-up failed; run bulkhead doctor --fix"), err)
	}
	return nil
}

// encodeDeleteResponse returns the task API's DeleteResponse in protobuf's wire format. Its exit status is the one that
// containerd gives a task whose shim has died.
func encodeDeleteResponse(exitedAt time.Time) []byte {
	const (
		exitStatusField = 2 // DeleteResponse.exit_status
		exitedAtField   = 3 // DeleteResponse.exited_at
		secondsField    = 1 // Timestamp.seconds
	)
	timestamp := appendVarintField(nil, secondsField, uint64(exitedAt.Unix())) //nolint:gosec // It is after 1970.

	response := appendVarintField(nil, exitStatusField, 128+uint64(syscall.SIGKILL))
	response = protowire.AppendTag(response, exitedAtField, protowire.BytesType)
	return protowire.AppendBytes(response, timestamp)
}

func appendVarintField(message []byte, field protowire.Number, value uint64) []byte {
	message = protowire.AppendTag(message, field, protowire.VarintType)
	return protowire.AppendVarint(message, value)
}
