package oci

import (
	"bytes"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
)

// Run runs a command to completion. If the command fails, the error includes its output.
//
// Use it in place of cmd.Run, whose wait4(2) would race with the shim's reaper.
func Run(cmd *exec.Cmd) error {
	var output bytes.Buffer
	cmd.Stdout = &output
	cmd.Stderr = &output
	// The command may leave a child running that keeps the output pipe open.
	cmd.WaitDelay = time.Second

	exits, err := reaper.Default.Start(cmd)
	if err != nil {
		return fmt.Errorf("%s: %w", cmd.Path, err)
	}
	status, err := reaper.Default.Wait(cmd, exits)
	if err != nil || status != 0 {
		return fmt.Errorf("%s: exit status %d: %s", cmd.Path, status, strings.TrimSpace(output.String()))
	}
	return nil
}
