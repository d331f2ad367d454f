package integration

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
)

// engineWorkload runs a program whose arguments are steps, as those of tool/ are, on a backend that has no exec.
func engineWorkload(backend, settings, file string) faultWorkload {
	name := filepath.Base(file)
	return faultWorkload{
		backend:  backend,
		settings: settings,
		program: func(t testing.TB, data string) oci.SpecOpts {
			if _, err := os.Stat(filepath.Join(data, name)); err != nil {
				writeFile(t, filepath.Join(data, name), readFile(file))
				writeFile(t, data+"/flood", strings.Repeat("x", 300_000))
			}
			require.NoError(t, os.RemoveAll(data+"/written"))
			return oci.WithProcessArgs("/data/"+name, "write=/data/written", "read=/data/flood", "idle")
		},
		use: func(r *round) error {
			if err := r.awaitFile(r.data + "/written"); err != nil {
				return err
			}
			return r.execIsRefused()
		},
	}
}

// uncachedComponentWorkload has a new component for each round, so that faults meet the compiler and its cache.
func uncachedComponentWorkload() faultWorkload {
	return faultWorkload{
		backend: "component",
		program: func(t testing.TB, data string) oci.SpecOpts {
			const customSection = 0
			writeFile(t, data+"/new.wasm", minimalComponent(runSpins)+wasmSection(customSection, lengthPrefixed(rand.Text())))
			return oci.WithProcessArgs("/data/new.wasm")
		},
		use: (*round).execIsRefused,
	}
}

// awaitFile waits for the program to write a file, unless the fault ends it first.
func (r *round) awaitFile(path string) error {
	for readFile(path) == "" {
		status, err := r.task.Status(r.ctx)
		if err != nil {
			return err
		}
		if status.Status != containerd.Running {
			return fmt.Errorf("the program is %s, with exit code %d", status.Status, status.ExitStatus)
		}
		time.Sleep(5 * time.Millisecond)
	}
	return nil
}

func (r *round) execIsRefused() error {
	process := &specs.Process{Args: []string{"/bin/true"}, Cwd: "/", Capabilities: &specs.LinuxCapabilities{}}
	_, err := r.task.Exec(r.ctx, "x", process, cio.NullIO)
	switch {
	case err == nil:
		return errors.New("an exec was admitted")
	case errdefs.IsPermissionDenied(err):
		return nil
	default:
		return err
	}
}

func TestFaultsLeaveNothingOfAnEngine(t *testing.T) {
	injectsFaults(t)
	if underEmulation {
		t.Skip("it is slow under emulation, and no engine needs KVM; make test-faults runs it")
	}
	kinds := faults
	if *faultsFlag == 0 {
		// The timeouts are the same on every backend, and TestFaultsLeaveNothing has waited for each.
		kinds = slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return f.hangs })
	}
	rules := "network.egress = 'allowlist'\nnetwork.allow = ['site.test:443']\nnetwork.resolvers = ['" + resolverAddress + "']"
	for _, tc := range []struct {
		name     string
		workload faultWorkload
	}{
		{"wasm", engineWorkload("wasm", "", toolsDir+"/tool.wasm")},
		{"v8", engineWorkload("v8", rules, "testdata/script.ts")},
		{"component", engineWorkload("component", rules, toolComponent)},
		{"component, not cached", uncachedComponentWorkload()},
	} {
		t.Run(tc.name, func(t *testing.T) { requireFaultsLeaveNothing(t, tc.workload, kinds) })
	}
}
