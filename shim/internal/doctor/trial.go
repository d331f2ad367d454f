package doctor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/log"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/events"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/reap"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/task"
)

const (
	trialNamespace = "bulkhead-doctor"
	trialTimeout   = 2 * time.Minute
	// emptyModule is (module (func (export "_start"))).
	emptyModule = "\x00asm\x01\x00\x00\x00" + "\x01\x04\x01\x60\x00\x00" + "\x03\x02\x01\x00" + "\x07\x0a\x01\x06_start\x00\x00" + "\x0a\x04\x01\x02\x00\x0b"
)

// try runs a container on one backend, through the shim's own task service. Its
// program is the front binary, which is static and so needs no image.
func try(ctx context.Context, settings policy.Backend, front string, all []backends.Backend) Finding {
	subject := "backend " + settings.Name
	if err := reap.Start(); err != nil {
		return failure(subject, Problem, err.Error())
	}
	if b, remembers := admission.FindBackend(all, settings.Name, settings.Shim != "").(backends.Reprober); remembers {
		b.Reprobe()
	}
	program, status := admission.Probe(ctx, all, settings)
	if status.Problem != "" {
		return failure(subject, Problem, status.Problem)
	}
	if os.Geteuid() != 0 {
		return Finding{subject, Problem, "only root can try " + program, "run doctor with sudo"}
	}
	began := time.Now()
	waived, err := runTrial(ctx, settings, program, front, all)
	switch {
	case err != nil:
		return Finding{subject, Problem, fmt.Sprintf("%s could not run a container: %v", program, err), "mend what it reports, or reinstall it"}
	case len(waived) > 0:
		return failure(subject, Warning, waived[0].Message)
	}
	return Finding{Subject: subject, Status: OK, Message: fmt.Sprintf("%s ran a container in %s", program, time.Since(began).Round(time.Millisecond))}
}

// runTrial returns the checks on the backend itself that a profile would have to waive.
func runTrial(ctx context.Context, backend policy.Backend, program, front string, all []backends.Backend) (waived []policy.Violation, err error) {
	bundle, err := os.MkdirTemp("", "bulkhead-doctor-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(bundle) // nothing is ever mounted in it
	id := filepath.Base(bundle)
	output, auditLog, policyFile := filepath.Join(bundle, "output"), filepath.Join(bundle, "audit.jsonl"), filepath.Join(bundle, "policy.toml")
	settings := fmt.Sprintf("path = %q", program)
	if backend.Shim != "" {
		settings = fmt.Sprintf("shim = %q, isolation = %q", program, backend.Isolation)
	}
	text := fmt.Sprintf("version = 1\naudit.path = %q\nbackends.%q = { %s }\nprofiles.sandboxed = { backends = [%[2]q], waive = ['runc.version', 'log.uri'] }\n", auditLog, backend.Name, settings)
	code, err := os.ReadFile(front)
	if backend.Name == policy.Wasm {
		code = []byte(emptyModule)
	} else if err != nil {
		return nil, fmt.Errorf("the trial needs the shim as its program: %w", err)
	}
	options, err := typeurl.MarshalAnyToProto(&runtimeoptions.Options{ConfigPath: policyFile})
	if err := errors.Join(err, os.WriteFile(policyFile, []byte(text), 0o600), writeBundle(bundle, id, code)); err != nil {
		return nil, err
	}

	quiet := logrus.New()
	quiet.SetOutput(io.Discard)
	ctx, cancel := context.WithTimeout(log.WithLogger(ctx, logrus.NewEntry(quiet)), trialTimeout)
	defer cancel()
	defer os.Remove(filepath.Join(backends.RunDir, trialNamespace))
	status, err := runTask(ctx, all, &taskapi.CreateTaskRequest{ID: id, Bundle: bundle, Stdout: "file://" + output, Stderr: "file://" + output, Options: options})
	if err != nil {
		return nil, err
	}
	if printed, _ := os.ReadFile(output); status != 0 || backend.Name != policy.Wasm && !strings.Contains(string(printed), invocation.FrontBinary) {
		return nil, fmt.Errorf("it exited with status %d: %s", status, strings.TrimSpace(string(printed)))
	}
	err = audit.Read(ctx, auditLog, false, func(e audit.Entry) error {
		waived = append(waived, slices.DeleteFunc(e.Waived, func(v policy.Violation) bool { return v.Check != "runc.version" })...)
		return nil
	})
	return waived, err
}

func runTask(ctx context.Context, all []backends.Backend, create *taskapi.CreateTaskRequest) (code uint32, err error) {
	id := create.GetID()
	service := task.New(task.Config{
		Sandboxes: sandbox.NewManager(sandbox.Config{
			Namespace: trialNamespace,
			Backends:  all,
			Store:     state.NewStore(backends.DefaultDirs()),
			Host:      sandbox.LinuxHost{},
		}),
		Events:  events.NewPublisher("", trialNamespace),
		SetBusy: func(bool) {},
		Stop:    func() {},
	})
	if _, err := service.Create(ctx, create); err != nil {
		return 0, err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), trialTimeout)
		defer cancel()
		_, _ = service.Kill(ctx, &taskapi.KillRequest{ID: id, Signal: uint32(syscall.SIGKILL)})
		_, _ = service.Wait(ctx, &taskapi.WaitRequest{ID: id})
		_, deleteErr := service.Delete(ctx, &taskapi.DeleteRequest{ID: id})
		err = errors.Join(err, deleteErr)
	}()
	if _, err := service.Start(ctx, &taskapi.StartRequest{ID: id}); err != nil {
		return 0, err
	}
	exit, err := service.Wait(ctx, &taskapi.WaitRequest{ID: id})
	return exit.GetExitStatus(), err
}

func writeBundle(bundle, id string, program []byte) error {
	spec, err := json.Marshal(specs.Spec{
		Version: specs.Version,
		Root:    &specs.Root{Path: "rootfs"},
		Process: &specs.Process{Args: []string{"/trial", "-version"}, Cwd: "/", Capabilities: &specs.LinuxCapabilities{}, NoNewPrivileges: true},
		Mounts:  []specs.Mount{{Destination: "/proc", Type: "proc", Source: "proc"}, {Destination: "/dev", Type: "tmpfs", Source: "tmpfs"}},
		Linux: &specs.Linux{
			CgroupsPath: "/" + id,
			Namespaces: []specs.LinuxNamespace{
				{Type: specs.PIDNamespace}, {Type: specs.MountNamespace}, {Type: specs.NetworkNamespace}, {Type: specs.IPCNamespace}, {Type: specs.UTSNamespace},
			},
		},
	})
	rootfs := filepath.Join(bundle, "rootfs")
	return errors.Join(err, os.WriteFile(filepath.Join(bundle, "config.json"), spec, 0o600),
		os.Mkdir(rootfs, 0o755), os.WriteFile(filepath.Join(rootfs, "trial"), program, 0o700)) //nolint:gosec // It is a program.
}
