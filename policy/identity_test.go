package policy_test

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// A verdictCase is a real client's spec with a change, and the checks that refuse it.
type verdictCase struct {
	name, spec, profile string
	edit                change
	want                string
}

func assertVerdicts(t *testing.T, cases []verdictCase) {
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			r := request(t, c.spec)
			c.edit(r)
			d := withProfile(t, c.profile).Admit(r)
			assert.Equal(t, c.want, strings.Join(checksOf(d.Violations), ","), d.Refusal())
		})
	}
}

const (
	onlyWork      = "mounts.allow = ['/srv/work']"
	toolAuthority = "traits = ['tool-authority']"
)

func nerdctlFlag(flag string) change {
	return func(r *policy.Request) {
		h := &r.Spec.Hooks.CreateRuntime[0]
		h.Args = append([]string{h.Args[0], flag}, h.Args[1:]...)
	}
}

func TestAClientsShapeOrNameAloneEarnsNoExemption(t *testing.T) {
	const root = "/var/lib/nerdctl"
	configured := func(r *policy.Request) { host(r).NerdctlDataRoot = func() string { return "/data/n" } }
	assertVerdicts(t, []verdictCase{
		{"nerdctl's state", "nerdctl-volume", toolAuthority, nothing, ""},
		{"moved by its flag", "nerdctl-volume", toolAuthority,
			all(moved(root, "/data/n"), nerdctlFlag("--data-root=/data/n")), ""},
		{"moved by its configuration", "nerdctl-volume", toolAuthority, all(moved(root, "/data/n"), configured), ""},
		{"moved by the annotation", "nerdctl-volume", onlyWork, moved(root, "/data/n"), "hook.program,mount.allow"},
		{"moved into credentials", "nerdctl-volume", "",
			all(moved(root, "/home/dev/.ssh"), nerdctlFlag("--data-root=/home/dev/.ssh")), "hook.program,mount.protected"},
		{"Docker in credentials", "docker26-volume", "", moved("/var/lib/docker", "/root/.aws"),
			"mount.protected,rootfs.protected"},
		{"Docker in its snap", "docker26-volume", onlyWork, moved("/var/lib/docker", "/var/snap/docker/common/docker"), ""},
		{"a kubelet in /etc", "kubelet-volumes-app", "", moved("/var/lib/kubelet", "/etc/kubernetes"), "mount.protected"},

		{"an installed init", "ctr-plain", toolAuthority, bind("/usr/libexec/docker/docker-init", "ro"), ""},
		{"an init anywhere else", "ctr-plain", toolAuthority, bind("/srv/other/tini", "ro"), "floor.mounts"},
		{"a driver's name in a project", "ctr-plain", "gpu = true\n" + onlyWork,
			all(device("/dev/nvidia0", "c", 195, 0), bind("/usr/src/nvidia/key", "ro")), "mount.allow"},
	})
}

func TestAClientsHookAndLoggerAreCheckedByTheirSettings(t *testing.T) {
	gpuHook := func(args ...string) change {
		return hook("createContainer", specs.Hook{Path: "/usr/bin/nvidia-ctk", Args: append([]string{"nvidia-ctk"}, args...)})
	}
	linkedToSystem := func(r *policy.Request) {
		host(r).Program = func(string) (policy.Program, error) {
			return policy.Program{Path: "/usr/bin/sh", RootOnly: true}, nil
		}
	}
	logger := logTo("binary:///usr/bin" + nerdctlLogger)
	logPath := func(file string) change { return annotate("nerdctl/log-config", `{"opts":{"log-path":"`+file+`"}}`) }
	storedLogPath := func(file string) change {
		return func(r *policy.Request) {
			host(r).NerdctlLogConfig = func(string) ([]byte, error) {
				return []byte(`{"opts":{"log-path":"` + file + `"}}`), nil
			}
		}
	}
	noMounts := func(r *policy.Request) { r.Spec.Mounts = slices.DeleteFunc(r.Spec.Mounts, policy.IsBind) }
	const volume = "/var/lib/nerdctl/1935db59/volumes/default/v/_data"
	assertVerdicts(t, []verdictCase{
		{"a PID file", "nerdctl-plain", onlyWork, annotate("nerdctl/pid-file", "/srv/work/pid"), ""},
		{"a protected PID file", "nerdctl-plain", "", annotate("nerdctl/pid-file", "/etc/nologin"), "hook.program"},
		{"another network namespace", "nerdctl-plain", "", annotate("nerdctl/network-namespace", "/proc/1/ns/net"),
			"hook.program"},
		{"a namespace that is a path", "nerdctl-plain", "", annotate("nerdctl/namespace", "../../etc"), "hook.program"},
		{"installed CNI plugins", "nerdctl-plain", onlyWork,
			all(nerdctlFlag("--cni-path=/usr/lib/cni"), nerdctlFlag("--cni-netconfpath=/etc/cni/net.d")), ""},
		{"a workload's CNI plugins", "nerdctl-plain", "", nerdctlFlag("--cni-path=/srv/work"), "hook.program"},
		{"the same, with nerdctl listed", "nerdctl-plain", "hooks.allow = ['/usr/local/bin/nerdctl']",
			nerdctlFlag("--cni-path=/srv/work"), ""},
		{"the hook's own log", "nerdctl-plain", "", nerdctlFlag("--log-file=/root/.bashrc"), "hook.program"},
		{"a symlink with a client's name", "ctr-plain", "", all(nerdctlHook("/srv/work/nerdctl"), linkedToSystem),
			"hook.program"},

		{"a log path", "nerdctl-plain", onlyWork, all(logger, logPath("/srv/work/log")), ""},
		{"a protected log path", "nerdctl-plain", "", all(logger, logPath("/etc/cron.d/x")), "log.uri"},
		{"a log path that the annotation hides", "nerdctl-plain", "",
			all(logger, logPath("/srv/work/log"), storedLogPath("/etc/cron.d/x")), "log.uri"},
		{"logger settings in a volume", "nerdctl-plain", "",
			logTo("binary:///usr/bin/nerdctl?_NERDCTL_INTERNAL_LOGGING=" + volume), "log.uri"},
		{"a state directory in a volume", "nerdctl-hardened", "", all(annotate("nerdctl/state-dir", volume), noMounts),
			"hook.program"},
		{"a workload's networks", "nerdctl-plain", onlyWork, nerdctlFlag("--cni-netconfpath=/srv/work/net"), "hook.program"},
		{"networks by way of a symlink", "nerdctl-plain", "", nerdctlFlag("--cni-netconfpath=/srv/link/../../etc/cni"),
			"hook.program"},
		{"a workload's logger settings", "nerdctl-plain", "",
			logTo("binary:///usr/bin/nerdctl?_NERDCTL_INTERNAL_LOGGING=/srv/work"), "log.uri"},

		{"NVIDIA's hook", "ctr-plain", "gpu = true", gpuHook("hook", "update-ldcache", "--ldconfig-path", "/sbin/ldconfig"),
			""},
		{"another of its commands", "ctr-plain", "gpu = true", gpuHook("cdi", "generate", "--output=/etc/x"), "hook.program"},
		{"a workload's ldconfig", "ctr-plain", "gpu = true",
			gpuHook("hook", "update-ldcache", "--ldconfig-path=/srv/work/x"), "hook.program"},
	})
}

func TestAGPUIsKnownByItsDriver(t *testing.T) {
	drivers := func(r *policy.Request) {
		host(r).Drivers = func(major int64) []string {
			return map[int64][]string{195: {"nvidia", "nvidiactl"}, 243: {"nvme"}, 510: {"nvidia-uvm"}}[major]
		}
	}
	opens := func(major int64) specs.LinuxDeviceCgroup {
		return specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: &major, Minor: new(int64(0)), Access: "rw"}
	}
	assertVerdicts(t, []verdictCase{
		{"a dynamic major", "ctr-plain", "gpu = true",
			all(drivers, device("/dev/nvidia-uvm", "c", 510, 0), deviceRule(opens(510))), ""},
		{"a disk's", "ctr-plain", "gpu = true",
			all(drivers, device("/dev/nvidia-uvm", "c", 243, 0), deviceRule(opens(243))), "device.host,device.rule"},
		{"one that is still free", "ctr-plain", "gpu = true", all(drivers, device("/dev/nvidia-uvm", "c", 244, 0)),
			"device.host"},
		{"offline, a dynamic major", "ctr-plain", "gpu = true", device("/dev/nvidia-uvm", "c", 243, 0), ""},
		{"offline, a GPU with one", "ctr-plain", "gpu = true", device("/dev/nvidia9", "c", 243, 0), "device.host"},
	})

	r := request(t, "ctr-plain")
	all(drivers, device("/dev/nvidia-uvm", "c", 510, 0), device("/dev/nvidia9", "c", 243, 0))(r)
	d := withProfile(t, "gpu = true\nwaive = ['device.host']").Admit(r)
	for major, want := range map[int64][]string{510: {}, 243: {"device.rule"}} {
		_, verdict := d.AdmitUpdate(&specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{opens(major)}})
		assert.Equal(t, want, checksOf(verdict.Violations), major)
	}
}

// overlayAt puts the given directory on an overlay with the given layers. A relative one cannot be opened.
func overlayAt(dir string, layers ...string) change {
	return func(r *policy.Request) {
		host(r).Locate = func(p string) policy.Location {
			l := at(p)
			if dir == "/" || p == dir {
				l.Device, l.FSType = "0:99", "overlay"
			}
			if dir != "/" && p == dir {
				l.Inner = "/"
			}
			return l
		}
		host(r).Layers = func(l policy.Location) (found []policy.Layer, err error) {
			for _, name := range layers {
				layer := policy.Layer{Location: at(name)}
				if dir == "/" || !strings.HasPrefix(name, "/") {
					layer.Err = errors.New("cannot be opened")
				}
				if l.FSType == "overlay" {
					found = append(found, layer)
				}
			}
			return found, nil
		}
	}
}

func TestTheOverlaysOfHostsAndRuntimesPass(t *testing.T) {
	const (
		snapshot    = "/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots/7/fs"
		dockerLayer = "/var/lib/docker/overlay2/0a/diff"
		volume      = "/var/lib/docker/volumes/v/_data"
	)
	dockerRoot := request(t, "docker26-plain").Spec.Root.Path
	imageVolume := "/run/containerd/io.containerd.grpc.v1.cri/image-volumes/" + request(t, "kubelet-plain-app").PodID() + "/a"
	assertVerdicts(t, []verdictCase{
		{"a host that is a container", "docker26-volume", onlyWork, all(overlayAt("/", dockerLayer), bind("/srv/work")), ""},
		{"Docker's root", "docker26-plain", onlyWork, overlayAt(dockerRoot, dockerLayer, "l/ABC234"), ""},
		{"Docker's root from containerd's images", "docker26-plain", onlyWork, overlayAt(dockerRoot, snapshot, "8/fs"), ""},
		{"a root of that shape from credentials", "docker26-plain", "", overlayAt(dockerRoot, dockerLayer, "/root/.ssh"),
			"rootfs.protected"},
		{"or from a relative name", "docker26-plain", "", overlayAt(dockerRoot, ".ssh"), "rootfs.protected"},
		{"an image volume", "kubelet-plain-app", toolAuthority,
			all(overlayAt(imageVolume, snapshot), bind(imageVolume, "ro")), ""},
		{"a volume of other volumes", "docker26-plain", toolAuthority,
			all(overlayAt(volume, "/var/lib/docker/volumes/base/_data"), bind(volume)), ""},
		{"a volume of another container's layer", "docker26-plain", "", all(overlayAt(volume, dockerLayer), bind(volume)),
			"mount.protected"},
		{"a volume of a snapshot", "docker26-plain", "", all(overlayAt(volume, snapshot), bind(volume)), "mount.protected"},
	})
}

func TestResolvingPathsIsBounded(t *testing.T) {
	deep := strings.Repeat("/a", 2040)
	for name, edit := range map[string]change{
		"deep destinations": func(r *policy.Request) {
			for i := range 2000 {
				mount("tmpfs", "", fmt.Sprint(deep, "/", i))(r)
			}
		},
		"long symlinks under many mounts": func(r *policy.Request) {
			for i := range 2000 {
				mount("tmpfs", "", fmt.Sprint("/link/", i))(r)
			}
		},
		"deep entries in PATH": env("PATH=" + strings.Repeat(deep+":", 200) + "/bin"),
	} {
		r, work := request(t, "ctr-plain"), 0
		edit(r)
		host(r).Entry = func(_ int, p string) (policy.Entry, error) {
			entry, err := policy.Entry{}, fs.ErrNotExist
			if p == "/link" {
				entry, err = policy.Entry{Mode: fs.ModeSymlink, Target: strings.Repeat("./", 2000) + "link"}, nil
			}
			work += len(p) + len(entry.Target)
			return entry, err
		}
		d := policy.Default().Admit(r)
		assert.Equal(t, []string{"path.unresolved"}, checksOf(d.Violations), name)
		assert.Less(t, work, 17<<20, name)
		assert.Less(t, len(d.Violations), 200, name)
	}
}
