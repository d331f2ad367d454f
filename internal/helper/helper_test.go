package helper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
)

// testConfig tells the test helper what to do.
type testConfig struct {
	Action string
	Text   string
}

type testReport struct {
	Text string
}

type testProtocol = ipc.Protocol[testConfig, testReport]

// protocols has a protocol for each transport. The test binary acts as the helper when its argument is one of the keys.
var protocols = map[string]testProtocol{
	"stdio":  {Program: "bulkhead-test", Version: 1, Transport: ipc.Stdio},
	"stdin":  {Program: "bulkhead-test", Version: 1, Transport: ipc.Stdin},
	"socket": {Program: "bulkhead-test", Version: 1, Transport: ipc.Socket},
}

func TestMain(m *testing.M) {
	if protocol, ok := protocols[os.Args[len(os.Args)-1]]; ok && len(os.Args) == 2 {
		conn := protocol.Connect()
		if err := beHelper(conn); err != nil {
			conn.Fail(err)
			os.Exit(1)
		}
		os.Exit(0)
	}

	exits := make(chan os.Signal, 1)
	signal.Notify(exits, unix.SIGCHLD)
	go func() {
		for range exits {
			_ = reaper.Reap()
		}
	}()
	os.Exit(m.Run())
}

func beHelper(conn *ipc.Conn[testConfig, testReport]) error {
	config, err := conn.ReadConfig()
	if err != nil {
		return err
	}
	switch config.Action {
	case "echo":
		return conn.Report(testReport{Text: config.Text})
	case "print":
		_, err := fmt.Print(config.Text)
		return err
	case "fail":
		return errors.New(config.Text)
	case "hang":
		time.Sleep(time.Hour)
	case "await":
		return conn.AwaitProceed()
	case "environment":
		return conn.Report(testReport{Text: strings.Join(os.Environ(), " ")})
	case "write to descriptor 4":
		_, err := unix.Write(4, []byte(config.Text))
		return err
	}
	return nil
}

func specFor(transport string) Spec {
	return Spec{Path: "/proc/self/exe", Args: []string{transport}}
}

func start(t *testing.T, protocol testProtocol, spec Spec) *Process[testConfig, testReport] {
	t.Helper()
	process, err := Start(protocol, spec)
	require.NoError(t, err)
	t.Cleanup(func() {
		killAndWait(process.Process)
		process.Close()
	})
	return process
}

func startWithConfig(t *testing.T, transport string, config testConfig) *Process[testConfig, testReport] {
	t.Helper()
	process := start(t, protocols[transport], specFor(transport))
	require.NoError(t, process.Configure(t.Context(), &config))
	return process
}

func TestFindLooksOnlyBesideTheRunningProgram(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	path, err := Find(filepath.Base(self))
	require.NoError(t, err)
	require.Equal(t, self, path)

	path, err = Find("sh")
	require.Error(t, err)
	require.Equal(t, filepath.Join(filepath.Dir(self), "sh"), path)

	_, err = Start(protocols["stdio"], Spec{})
	require.ErrorContains(t, err, "start bulkhead-test, which belongs beside the shim")
}

func TestReportsAndFailuresArrive(t *testing.T) {
	for _, transport := range []string{"stdio", "socket"} {
		t.Run(transport, func(t *testing.T) {
			process := startWithConfig(t, transport, testConfig{Action: "echo", Text: "hello"})
			report, err := process.Receive(t.Context())
			require.NoError(t, err)
			require.Equal(t, "hello", report.Text)

			_, err = process.Receive(t.Context())
			require.EqualError(t, err, "bulkhead-test did not answer: EOF")

			process = startWithConfig(t, transport, testConfig{Action: "fail", Text: "no such file"})
			_, err = process.Receive(t.Context())
			require.EqualError(t, err, "no such file")
		})
	}
}

func TestStartRecordsThenJoinsTheCgroup(t *testing.T) {
	var steps []string
	spec := specFor("stdio")
	spec.Record = func(id proc.Identity) error {
		steps = append(steps, fmt.Sprint("record ", id.Pid, id.Alive()))
		return nil
	}
	spec.JoinCgroup = func(pid int) error {
		steps = append(steps, fmt.Sprint("join ", pid))
		return nil
	}

	pid := start(t, protocols["stdio"], spec).Pid()
	require.Equal(t, []string{fmt.Sprint("record ", pid, true), fmt.Sprint("join ", pid)}, steps)
	session, err := unix.Getsid(pid)
	require.NoError(t, err)
	require.Equal(t, pid, session)
}

func TestFailedStartLeavesNoProcess(t *testing.T) {
	failure := errors.New("no space left")
	for name, step := range map[string]struct{ recordErr, joinErr error }{
		"record": {recordErr: failure},
		"cgroup": {joinErr: failure},
	} {
		var started proc.Identity
		spec := specFor("stdio")
		spec.Record = func(id proc.Identity) error {
			started = id
			return step.recordErr
		}
		spec.JoinCgroup = func(int) error { return step.joinErr }

		_, err := Start(protocols["stdio"], spec)
		require.ErrorIs(t, err, failure, name)
		require.NotZero(t, started.Pid, name)
		require.False(t, started.Alive(), name)
	}
}

func TestHelperExitsIfTheShimGoesBeforeSendingAConfig(t *testing.T) {
	for transport, protocol := range protocols {
		process := start(t, protocol, specFor(transport))
		process.Close()
		require.Equal(t, 1, process.Wait().Status, transport)
	}
}

func TestHelperRefusesAShimOfALaterRelease(t *testing.T) {
	later := protocols["socket"]
	later.Version = 2
	process := start(t, later, specFor("socket"))
	require.NoError(t, process.Configure(t.Context(), &testConfig{Action: "echo"}))
	_, err := process.Receive(t.Context())
	require.ErrorContains(t, err, "bulkhead-test accepts configs up to version 1, but the shim sent version 2")
}

func TestHelperInheritsNoEnvironment(t *testing.T) {
	t.Setenv("SECRET", "of the shim")
	report, err := startWithConfig(t, "stdio", testConfig{Action: "environment"}).Receive(t.Context())
	require.NoError(t, err)
	require.Empty(t, report.Text)
}

func TestFilesFollowTheSocket(t *testing.T) {
	shimEnd, helperEnd, err := SocketPair()
	require.NoError(t, err)
	defer shimEnd.Close()
	spec := specFor("socket")
	spec.Files = []*os.File{helperEnd}
	process := start(t, protocols["socket"], spec)
	require.NoError(t, helperEnd.Close())

	require.NoError(t, process.Configure(t.Context(), &testConfig{Action: "write to descriptor 4", Text: "hello"}))
	written, err := io.ReadAll(shimEnd)
	require.NoError(t, err)
	require.Equal(t, "hello", string(written))
}

func TestOnlyProceedWakesAWaitingHelper(t *testing.T) {
	process := startWithConfig(t, "socket", testConfig{Action: "await"})
	require.NoError(t, process.Proceed())
	require.Zero(t, process.Wait().Status)

	process = startWithConfig(t, "socket", testConfig{Action: "await"})
	process.Close()
	require.Equal(t, 1, process.Wait().Status)
}

func TestReceiveStopsWithTheContext(t *testing.T) {
	process := startWithConfig(t, "stdio", testConfig{Action: "hang"})
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()

	_, err := process.Receive(ctx)
	var noAnswer *NoAnswerError
	require.ErrorAs(t, err, &noAnswer)
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestReportSizeIsBounded(t *testing.T) {
	large := testConfig{Action: "echo", Text: strings.Repeat("x", ipc.DefaultMaxReportSize)}
	_, err := startWithConfig(t, "stdio", large).Receive(t.Context())
	require.ErrorContains(t, err, "too long")

	raised := protocols["stdio"]
	raised.MaxReportSize = 2 * ipc.DefaultMaxReportSize
	process := start(t, raised, specFor("stdio"))
	require.NoError(t, process.Configure(t.Context(), &large))
	report, err := process.Receive(t.Context())
	require.NoError(t, err)
	require.Len(t, report.Text, len(large.Text))
}

func TestReportsSkipsLinesThatDoNotDecode(t *testing.T) {
	output := `{"Text":"ready"}` + "\n" + `{"Text":"a"}` + "\nnoise\n" + `{"Text":"b"}` + "\n" + `{"Text":"cut sh`
	process := startWithConfig(t, "stdio", testConfig{Action: "print", Text: output})
	_, err := process.Receive(t.Context())
	require.NoError(t, err)
	require.Equal(t, []testReport{{Text: "a"}, {Text: "b"}}, slices.Collect(process.Reports()))
}

func TestRunReturnsTheStatusAndStderr(t *testing.T) {
	require.NoError(t, Run(t.Context(), protocols["stdin"], specFor("stdin"), &testConfig{}))

	err := Run(t.Context(), protocols["stdin"], specFor("stdin"), &testConfig{Action: "fail", Text: "no kernel"})
	require.EqualError(t, err, "bulkhead-test exited with status 1: bulkhead-test: no kernel")
}

func TestRunKillsTheHelperWhenTheContextEnds(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	err := Run(ctx, protocols["stdin"], specFor("stdin"), &testConfig{Action: "hang"})
	require.ErrorContains(t, err, "bulkhead-test exited with status 137")
}
