package admission

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/containerd/containerd/v2/pkg/sys"
	"github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// Prepare turns the admitted spec into the one that the backend runs, by changing r.Spec in place. It adds what
// depends on this host, and replaces the path of each source and namespace with a pin in containerDir.
//
// If Prepare succeeds, the caller must close the ResolvConf. In either case it must call mounts.Unpin in the end.
func (r *Result) Prepare(containerDir string) (ResolvConf, error) {
	resolvConf, err := r.openResolvConf(containerDir)
	if err != nil {
		resolvConf.Close()
		return ResolvConf{}, fmt.Errorf("prepare resolv.conf: %w", err)
	}
	if err := r.finishSpec(containerDir); err != nil {
		resolvConf.Close()
		return ResolvConf{}, err
	}
	return resolvConf, nil
}

func (r *Result) finishSpec(containerDir string) error {
	if err := r.maskDeniedPrograms(); err != nil {
		return fmt.Errorf("hide the denied programs: %w", err)
	}
	if err := r.applyDefaultSeccomp(); err != nil {
		return err
	}
	clampOOMScoreAdj(r.Spec.Process)
	if err := r.mountWasmLayer(); err != nil {
		return err
	}

	// Pinning comes last, because the steps before it add mounts.
	if err := r.pinSources(containerDir); err != nil {
		return err
	}
	if err := r.addExtraMounts(containerDir); err != nil {
		return err
	}
	if err := r.pinAnchors(); err != nil {
		return err
	}
	return r.pinNamespaces(containerDir)
}

// applyDefaultSeccomp gives the spec Docker's default seccomp profile, if the decision asks for it.
func (r *Result) applyDefaultSeccomp() error {
	if !r.DefaultSeccomp {
		return nil
	}
	// The profile allows more system calls to a process that holds the capabilities for them.
	capabilities := cmp.Or(r.Spec.Process.Capabilities, &specs.LinuxCapabilities{})
	profile, err := seccomp.GetDefaultProfile(&specs.Spec{Process: &specs.Process{Capabilities: capabilities}})
	if err != nil {
		return fmt.Errorf("make the default seccomp profile: %w", err)
	}
	isOmitted := func(arch specs.Arch) bool { return slices.Contains(r.OmittedArchitectures, arch) }
	profile.Architectures = slices.DeleteFunc(profile.Architectures, isOmitted)
	r.Spec.Linux.Seccomp = profile
	return nil
}

// clampOOMScoreAdj raises a negative oom_score_adj to the shim's own if the shim cannot go lower. Lowering it needs
// CAP_SYS_RESOURCE, which a host inside a container may lack, and the runtime would then fail to start the process.
func clampOOMScoreAdj(p *specs.Process) {
	if p.OOMScoreAdj == nil || *p.OOMScoreAdj >= 0 || hasSysResource() {
		return
	}
	own, err := sys.GetOOMScoreAdj(os.Getpid())
	if err == nil {
		p.OOMScoreAdj = new(max(*p.OOMScoreAdj, own))
	}
}

func hasSysResource() bool {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return false
	}
	return sets[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0
}

// pinSources pins the root and the source of each bind mount. The root goes first, as mounts.Release expects.
func (r *Result) pinSources(containerDir string) error {
	spec := r.Spec
	for _, mount := range slices.Sorted(maps.Keys(r.sources)) {
		if mount == policy.RootFS && r.rootInBundle {
			continue
		}
		pins, err := r.ensurePins(containerDir)
		if err != nil {
			return err
		}
		if r.Protects(mount) {
			if err := r.pinProtected(mount); err != nil {
				return err
			}
			continue
		}

		var path *string
		var options []string
		if mount == policy.RootFS {
			// The decision shares its Root with the request.
			spec.Root = new(*spec.Root)
			path = &spec.Root.Path
			options = []string{spec.Linux.RootfsPropagation}
		} else {
			path = &spec.Mounts[mount].Source
			options = spec.Mounts[mount].Options
		}

		shared := slices.Contains(options, "shared") || slices.Contains(options, "rshared")
		pin, err := pins.Add(r.sources[mount], shared)
		if err != nil {
			return fmt.Errorf("pin %s: %w", *path, err)
		}
		*path = pin
	}
	return nil
}

// ensurePins creates the directory of pins on first use. A container with no bind mount does without it.
func (r *Result) ensurePins(containerDir string) (*mounts.Pins, error) {
	if r.pins != nil {
		return r.pins, nil
	}
	pins, err := mounts.NewPins(containerDir, hostGIDOfRoot(r.Spec), r.Spec.Linux.MountLabel)
	if err != nil {
		return nil, err
	}
	r.pins = pins
	return pins, nil
}

// hostGIDOfRoot returns the host's GID for the container's group 0.
func hostGIDOfRoot(spec *specs.Spec) uint32 {
	for _, mapping := range spec.Linux.GIDMappings {
		if mapping.ContainerID == 0 {
			return mapping.HostID
		}
	}
	return 0
}

// addBindMount appends a bind mount that has no source yet, and returns its index.
func (r *Result) addBindMount(destination string, options ...string) int {
	r.Spec.Mounts = append(r.Spec.Mounts, specs.Mount{
		Type:        "bind",
		Destination: destination,
		Options:     append([]string{"bind", "nosuid", "nodev", "noexec"}, options...),
	})
	return len(r.Spec.Mounts) - 1
}

// replaceSource gives a mount a source that the shim has created. It is pinned like any other.
func (r *Result) replaceSource(mount int, path string) error {
	source, err := mounts.Open(path, false)
	if err != nil {
		return err
	}
	if old := r.sources[mount]; old != nil {
		_ = old.Close()
	}
	r.sources[mount] = source
	return nil
}
