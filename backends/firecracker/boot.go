package firecracker

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
)

// kernelArguments skip the hardware that Firecracker lacks. A panic ends the VM.
// A clone pays for each small page that it touches, and a huge page touches 512.
// A program may reserve more memory than a small VM has, as it could on the node.
const kernelArguments = "console=ttyS0 quiet reboot=k panic=-1 pci=off swiotlb=noforce cryptomgr.notests tsc=reliable no_timer_check transparent_hugepage=madvise " +
	"i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd sysctl.vm.overcommit_memory=1"

const guestDisk = "/dev/vda"

// boot brings the guest up to where it can run containers. If it fails, the machine is dead.
func (m *machine) boot(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case <-m.Done():
			cancel(m.exitError())
		case <-ctx.Done():
		}
	}()
	err := m.tryBoot(ctx)
	if err == nil {
		return nil
	}
	if m.Ended() {
		err = m.exitError() // whichever step noticed
	}
	if m.snapshotFailed(ctx, err) {
		m.origin.discard()
	}
	m.kill()
	m.console.readers.Wait()
	return fmt.Errorf("%w, and the console ends with: %s", err, m.console.String())
}

// snapshotFailed reports whether the snapshot may be why a boot failed with err. Other VMs share it, so it is not
// blamed for a kill, a cancelled Start, or an error in the sandbox's own disk or network.
func (m *machine) snapshotFailed(ctx context.Context, err error) bool {
	if !m.restoring {
		return false
	}
	if errors.Is(err, errAgentSilent) {
		return true
	}
	// Firecracker exits on a snapshot that it cannot load, but only after it has answered the request.
	select {
	case <-m.Done():
	case <-ctx.Done():
	case <-time.After(m.patience):
	}
	return m.Ended() && m.Wait().Status != backends.Killed
}

func (m *machine) exitError() error {
	return fmt.Errorf("firecracker exited with status %d", m.Wait().Status)
}

func (m *machine) tryBoot(ctx context.Context) error {
	interfaces, taps, err := m.wire()
	if err != nil {
		return fmt.Errorf("wire the network: %w", err)
	}
	m.taps = taps
	if saved := m.snapshot(len(taps)); m.shelf != "" {
		if patience, usable := saved.usable(); usable {
			m.patience, m.origin = patience, saved
		}
	}
	if err := m.makeDisk(ctx); err != nil {
		return fmt.Errorf("make the disk: %w", err)
	}
	var api *os.File
	if err := poll(ctx, func() (err error) {
		api, err = m.openSocket(wire.APISocket)
		return err
	}); err != nil {
		return err
	}
	defer api.Close()

	launched := time.Now()
	if err := m.launchGuest(ctx, api, taps); err != nil {
		return err
	}
	ctx, stop := m.withPatience(ctx)
	defer stop()
	conn, err := m.awaitAgent(ctx)
	if err != nil {
		return err
	}
	log.G(ctx).WithFields(log.Fields{"after": time.Since(launched).String(), "restored": m.origin != ""}).Info("the guest's agent answered")
	m.agent = ttrpc.NewClient(&agentConn{Conn: conn})
	seed := make([]byte, 64)
	rand.Read(seed)
	asked := time.Now()
	_, err = wire.SetUp.Call(ctx, m.agent, wire.Machine{Time: asked, Seed: seed, Disk: guestDisk, Interfaces: interfaces})
	m.killPatience = min(m.patience, 5*time.Second+25*time.Since(asked))
	if errors.Is(err, wire.ErrNoAnswer) {
		return cmp.Or(context.Cause(ctx), err)
	}
	m.restoring = false
	return err
}

// launchGuest restores the guest from its snapshot, or else boots it and makes that.
func (m *machine) launchGuest(ctx context.Context, api *os.File, taps []string) error {
	orders := wire.Boot{CPUs: m.cpus, MemoryMiB: (m.memory>>21 + 1) * 2, Arguments: kernelArguments, Taps: taps, TrackPages: m.shelf != ""}
	if m.origin != "" {
		orders.Snapshot = filepath.Join(wire.ShelfDir, filepath.Base(string(m.origin)))
		m.restoring = true
	}
	began := time.Now()
	if err := m.runHelper(ctx, api, "boot", orders); err != nil {
		return err
	}
	// Loading the kernel shows how fast the node is: a tenth of a second on
	// real hardware, and seconds under emulation or a tight CPU limit.
	m.patience = min(max(m.patience, 4*time.Second+40*time.Since(began)), 3*time.Minute)
	if m.shelf == "" || m.origin != "" {
		return nil
	}
	booting, stop := m.withPatience(ctx)
	defer stop()
	conn, err := m.awaitAgent(booting)
	if err != nil {
		return err
	}
	// If this fails, SetUp says why.
	agent := ttrpc.NewClient(conn)
	_, _ = wire.MountDisk.Call(booting, agent, guestDisk)
	_ = agent.Close() // no connection outlasts a snapshot
	if err := m.saveSnapshot(ctx, api, m.snapshot(len(taps))); err != nil {
		log.G(ctx).WithError(err).Warn("could not save a snapshot of the guest")
	}
	return nil
}

func (m *machine) runHelper(ctx context.Context, api *os.File, command string, orders wire.Boot) error {
	input, err := json.Marshal(orders)
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, m.install.vmmHelper, command)
	cmd.Stdin, cmd.ExtraFiles = bytes.NewReader(input), []*os.File{api}
	if err := oci.Run(cmd); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

var errAgentSilent = errors.New("its agent did not answer")

func (m *machine) withPatience(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, m.patience, fmt.Errorf("%w within %s", errAgentSilent, m.patience.Round(time.Second)))
}

func (m *machine) awaitAgent(ctx context.Context) (conn net.Conn, err error) {
	err = poll(ctx, func() (err error) {
		conn, err = m.dial(ctx, wire.CallPort)
		return err
	})
	return conn, err
}

// poll tries until it succeeds or ctx ends. It waits a twentieth of the time so
// far, so as to be neither late nor in a slow machine's way.
func poll(ctx context.Context, try func() error) error {
	for began := time.Now(); try() != nil; {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(time.Millisecond + time.Since(began)/20):
		}
	}
	return nil
}

// openSocket opens a socket in the jail as O_PATH. If Firecracker were taken
// over, it could put a symlink to any socket of the node there.
func (m *machine) openSocket(name string) (*os.File, error) {
	f, err := os.OpenFile(filepath.Join(m.root(), name), unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	if info, err := f.Stat(); err != nil || info.Mode().Type() != fs.ModeSocket {
		return nil, errors.Join(fmt.Errorf("%s is not a socket", name), f.Close())
	}
	return f, nil
}

// dial connects to a port of the guest.
func (m *machine) dial(ctx context.Context, port int) (*net.UnixConn, error) {
	socket, err := m.openSocket(wire.VsockSocket)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: fmt.Sprint("/proc/self/fd/", socket.Fd())})
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	// Firecracker answers with one short line once the guest has accepted.
	_, err = fmt.Fprintln(conn, "CONNECT", port)
	for answer, b := 0, make([]byte, 1); err == nil && b[0] != '\n'; answer++ {
		if _, err = io.ReadFull(conn, b); answer > 32 {
			err = errors.New("firecracker's answer is too long")
		}
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("connect to the guest: %w", err)
	}
	return conn, nil
}

// stream opens a stream that a call can then name.
func (m *machine) stream(ctx context.Context) (wire.Key, *net.UnixConn, error) {
	ctx, cancel := m.withPatience(ctx)
	defer cancel()
	conn, err := m.dial(ctx, wire.StreamPort)
	if err != nil {
		return 0, nil, err
	}
	key := m.newKey()
	if err := wire.WriteKey(conn, key); err != nil {
		return 0, nil, errors.Join(err, conn.Close())
	}
	return key, conn, nil
}

// call calls the agent, and kills a guest that does not answer in time. A call
// cannot be abandoned any other way, since its request may be stuck half sent.
func call[Request, Response any](ctx context.Context, m *machine, method wire.Method[Request, Response], request Request) (Response, error) {
	silence := time.AfterFunc(m.patience, m.kill)
	type result struct {
		response Response
		err      error
	}
	done := make(chan result, 1)
	go func() {
		defer silence.Stop()
		response, err := method.Call(context.WithoutCancel(ctx), m.agent, request)
		done <- result{response, err}
	}()
	select {
	case r := <-done:
		return r.response, r.err
	case <-ctx.Done():
		return *new(Response), ctx.Err()
	}
}
