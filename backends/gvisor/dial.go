package gvisor

import (
	"context"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
)

// Dial has runsc hand one end of a socket to the sandbox, which joins it to the port.
func (r *root) Dial(ctx context.Context, port uint16) (net.Conn, error) {
	dir, err := os.MkdirTemp(r.runsc.Root, "dial")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "s")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	if err := oci.Run(exec.CommandContext(ctx, r.runsc.Command, "--root="+r.runsc.Root, "port-forward", "--stream", socket, r.inst.ID, strconv.Itoa(int(port)))); err != nil {
		return nil, err
	}
	return listener.Accept()
}
