// Package front is the program that containerd runs twice for every container:
// to start a shim, and to clean up after it. Both runs hold up the container, so
// it links no protobuf runtime and no network stack, and leaves all real work
// to the resident shim.
package front

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// Main runs the front binary and returns its exit status.
func Main() int {
	flags, err := invocation.Parse(invocation.FrontBinary, os.Args[1:])
	if err != nil {
		return 2
	}
	if err := run(flags); err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead:", err)
		return 1
	}
	return 0
}

func run(flags *invocation.Flags) error {
	if err := invocation.SealDescriptors(); err != nil {
		return err
	}
	switch {
	case flags.Version:
		_, err := fmt.Println(invocation.FrontBinary, invocation.Version())
		return err
	case flags.Info:
		return becomeResident()
	case flags.Action == "start" && flags.Namespace != "" && flags.ID != "":
		return start(flags)
	case flags.Action == "delete":
		return cleanUp(flags)
	}
	return errors.New("containerd runs this program; try ctr run --runtime " + invocation.RuntimeName + ", or bulkhead --help")
}

// residentPath is beside the front's real file, so that a symlink on PATH is enough.
func residentPath() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	resident := filepath.Join(filepath.Dir(self), invocation.ResidentBinary)
	if _, err := os.Stat(resident); err != nil {
		return "", fmt.Errorf("%w; install it beside %s", err, self)
	}
	return resident, nil
}

func becomeResident() error {
	resident, err := residentPath()
	if err != nil {
		return err
	}
	return syscall.Exec(resident, append([]string{resident}, os.Args[1:]...), os.Environ())
}

// delegate has a child do the clean-up, since containerd kills this process
// after 5 s, and a busy node can take longer than that to end a sandbox.
func delegate() error {
	resident, err := residentPath()
	if err != nil {
		return err
	}
	pid, err := syscall.ForkExec(resident, append([]string{resident}, os.Args[1:]...),
		&syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Setpgid: true}})
	if err != nil {
		return err
	}
	var status syscall.WaitStatus
	if _, err := syscall.Wait4(pid, &status, 0, nil); err != nil || status != 0 {
		return errors.Join(errors.New("the clean-up failed; run bulkhead doctor --fix"), err)
	}
	return nil
}

// cleanUp answers delete. After an orderly end there is nothing left to do.
func cleanUp(flags *invocation.Flags) error {
	_, err := os.Lstat(filepath.Join(flags.Bundle, invocation.RecordFile))
	if !errors.Is(err, fs.ErrNotExist) {
		return delegate()
	}
	invocation.RemoveDeadSocket(flags.Bundle)
	// A DeleteResponse, with the status that containerd gives a task whose shim is gone.
	const exitStatusField, exitedAtField, secondsField = 2, 3, 1
	now := appendVarint(nil, secondsField, uint64(time.Now().Unix())) //nolint:gosec // It is after 1970.
	response := appendVarint(nil, exitStatusField, 128+uint64(syscall.SIGKILL))
	_, err = os.Stdout.Write(protowire.AppendBytes(protowire.AppendTag(response, exitedAtField, protowire.BytesType), now))
	return err
}

func appendVarint(b []byte, field protowire.Number, v uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(b, field, protowire.VarintType), v)
}

// runtimeName undoes containerd's way from a runtime name to a program's name.
func runtimeName(program string) string {
	name, ok := strings.CutPrefix(filepath.Base(program), "containerd-shim-")
	dash := strings.LastIndexByte(name, '-')
	if !ok || dash < 0 {
		return invocation.RuntimeName
	}
	return "io.containerd." + name[:dash] + "." + name[dash+1:]
}
