package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/log"
	"github.com/containerd/typeurl/v2"
	"github.com/sirupsen/logrus"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/events"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/task"
)

const (
	// trialNamespace is the containerd namespace of the test containers.
	trialNamespace = "bulkhead-doctor"
	trialTimeout   = 2 * time.Minute
)

// runTrial runs a test container through the shim's own task service, in this process and without containerd.
// It returns the violations by the backend itself, which a profile would have to waive in order to use it.
func (o Options) runTrial(ctx context.Context, t trial) ([]policy.Violation, error) {
	workload, err := t.workload()
	if err != nil {
		return nil, err
	}
	bundle, err := os.MkdirTemp("", "bulkhead-doctor-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(bundle) // Recursive removal is safe, because nothing is ever mounted in this bundle.

	id := filepath.Base(bundle)
	if err := t.writeBundle(bundle, id, workload); err != nil {
		return nil, err
	}
	request, err := createRequest(bundle, id)
	if err != nil {
		return nil, err
	}

	ctx, cancel := context.WithTimeout(withoutLogging(ctx), trialTimeout)
	defer cancel()
	// Deleting a container leaves its namespace's directory. This fails harmlessly if another doctor is using it.
	defer os.Remove(filepath.Join(o.Dirs.Run, trialNamespace))
	status, err := o.runTask(ctx, request)
	if err != nil {
		return nil, err
	}

	output, _ := os.ReadFile(filepath.Join(bundle, outputFile))
	if status != 0 || !strings.Contains(string(output), workload.wantOutput) {
		return nil, fmt.Errorf("it exited with status %d: %s", status, strings.TrimSpace(string(output)))
	}
	return backendViolations(ctx, filepath.Join(bundle, auditFile))
}

func createRequest(bundle, id string) (*taskapi.CreateTaskRequest, error) {
	options, err := typeurl.MarshalAnyToProto(&runtimeoptions.Options{ConfigPath: filepath.Join(bundle, policyFile)})
	if err != nil {
		return nil, err
	}
	output := "file://" + filepath.Join(bundle, outputFile)
	return &taskapi.CreateTaskRequest{ID: id, Bundle: bundle, Stdout: output, Stderr: output, Options: options}, nil
}

// withoutLogging keeps the task service's log out of doctor's output.
func withoutLogging(ctx context.Context) context.Context {
	logger := logrus.New()
	logger.SetOutput(io.Discard)
	return log.WithLogger(ctx, logrus.NewEntry(logger))
}

// runTask creates and starts a container, waits for it and deletes it. It returns the exit status.
func (o Options) runTask(ctx context.Context, request *taskapi.CreateTaskRequest) (status uint32, err error) {
	service := task.New(task.Config{
		Sandboxes: o.newManager(trialNamespace),
		Events:    events.NewPublisher("", trialNamespace),
		SetBusy:   func(bool) {},
		Stop:      func() {},
	})
	id := request.GetID()

	_, err = service.Create(ctx, request)
	if err != nil {
		return 0, err
	}
	defer func() {
		deleteErr := forceDelete(ctx, service, id)
		err = errors.Join(err, deleteErr)
	}()

	_, err = service.Start(ctx, &taskapi.StartRequest{ID: id})
	if err != nil {
		return 0, err
	}
	exit, err := service.Wait(ctx, &taskapi.WaitRequest{ID: id})
	return exit.GetExitStatus(), err
}

// forceDelete kills and deletes a container, even if a signal or the timeout has cancelled ctx.
func forceDelete(ctx context.Context, service *task.Service, id string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), trialTimeout)
	defer cancel()

	// The container has usually exited already. If it cannot be stopped, Delete reports that.
	_, _ = service.Kill(ctx, &taskapi.KillRequest{ID: id, Signal: uint32(syscall.SIGKILL)})
	_, _ = service.Wait(ctx, &taskapi.WaitRequest{ID: id})
	_, err := service.Delete(ctx, &taskapi.DeleteRequest{ID: id})
	return err
}

// backendViolations returns the waived violations in a trial's audit log that are about the backend itself.
func backendViolations(ctx context.Context, auditPath string) ([]policy.Violation, error) {
	var violations []policy.Violation
	err := audit.Read(ctx, auditPath, false, func(e audit.Entry) error {
		for _, v := range e.Waived {
			if v.Check == runcVersionCheck {
				violations = append(violations, v)
			}
		}
		return nil
	})
	return violations, err
}
