package admission

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/pkg/sys"
	"github.com/moby/sys/user"
	"github.com/moby/sys/userns"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/pelletier/go-toml/v2"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// host returns the facts of this node that Create and Exec both need.
func (g *Admitter) host(t *Result, bundle string) *policy.Host {
	h := &policy.Host{
		Locate:    t.node.Locate,
		Program:   describeProgram,
		Protected: g.ownPaths(bundle),
		Homes:     homes(),
		GPU:       unix.Access("/dev/nvidiactl", unix.F_OK) == nil,

		Layers:           t.node.Layers,
		VerifyLayers:     t.node.VerifyLayers,
		File:             mounts.File,
		Drivers:          charDrivers(),
		NerdctlDataRoot:  nerdctlDataRoot,
		NerdctlLogConfig: nerdctlLogConfig,
		ContainerdDirs:   containerdDirs(bundle),
		InUserNamespace:  userns.RunningInUserNS(),

		Entry: func(mount int, path string) (policy.Entry, error) {
			if source := t.sources[mount]; source != nil {
				return source.Entry(path)
			}
			return policy.Entry{}, fs.ErrNotExist
		},
		Module: func(mount int, path string) bool {
			source := t.sources[mount]
			return source != nil && source.IsModule(path)
		},
		Interpreter: func(mount int, path string) string {
			if source := t.sources[mount]; source != nil {
				return source.Interpreter(path)
			}
			return ""
		},
	}
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if filepath.IsAbs(dir) {
			h.SearchPath = append(h.SearchPath, filepath.Clean(dir))
		}
	}
	return h
}

// ownPaths returns bulkhead's and containerd's files, wherever this node keeps them.
func (g *Admitter) ownPaths(bundle string) (paths []policy.ProtectedPath) {
	add := func(what, path string) {
		if filepath.IsAbs(path) {
			paths = append(paths, policy.ProtectedPath{Path: filepath.Clean(path), What: what})
		}
	}
	add("bulkhead's policy", g.Policy.Path)
	if self, err := os.Executable(); err == nil {
		add("bulkhead's programs", filepath.Dir(self))
		add("bulkhead's runsc and guest images", filepath.Join(filepath.Dir(self), "..", "lib", "bulkhead"))
	}
	for _, socket := range g.Sockets {
		add("a runtime socket", strings.TrimPrefix(socket, "unix://"))
	}
	for _, dir := range containerdDirs(bundle) {
		add("containerd's state", dir)
	}
	return paths
}

// containerdDirs goes by a bundle, which is in containerd's state, and whose work link leads into containerd's root.
func containerdDirs(bundle string) (dirs []string) {
	work, _ := os.Readlink(filepath.Join(bundle, "work"))
	for _, dir := range []string{bundle, work} {
		if root, _, ok := strings.Cut(dir, "/io.containerd.runtime.v2.task/"); ok && filepath.IsAbs(root) {
			dirs = append(dirs, root)
		}
	}
	return dirs
}

// nerdctlDataRoot returns nothing for a file that cannot be read, and nerdctl would not have run with it.
func nerdctlDataRoot() string {
	var config struct {
		DataRoot string `toml:"data_root"`
	}
	text, _ := os.ReadFile("/etc/nerdctl/nerdctl.toml")
	_ = toml.Unmarshal(text, &config)
	return config.DataRoot
}

func nerdctlLogConfig(stateDir string) ([]byte, error) {
	const maxSize = 1 << 20
	data, _, err := readFile(filepath.Join(stateDir, "log-config.json"), maxSize)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
}

// charDrivers reads /proc/devices on first use. If that fails, no driver is known.
func charDrivers() func(major int64) []string {
	read := sync.OnceValue(func() map[int64][]string {
		text, _ := os.ReadFile("/proc/devices")
		return parseCharDrivers(string(text))
	})
	return func(major int64) []string { return read()[major] }
}

func parseCharDrivers(text string) map[int64][]string {
	drivers := map[int64][]string{}
	chars, _, _ := strings.Cut(text, "Block devices:")
	for line := range strings.Lines(chars) {
		number, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		if major, err := strconv.ParseInt(number, 10, 64); err == nil {
			drivers[major] = append(drivers[major], name)
		}
	}
	return drivers
}

// homes returns people's home folders. Those under /home are protected by their
// names even when they are not listed, so a long list is cut short there.
func homes() (dirs []string) {
	const firstPerson, nobody, maxUnderHome = 1000, 65534, 64
	people, _ := user.ParsePasswdFileFilter("/etc/passwd", func(u user.User) bool {
		return (u.Uid == 0 || u.Uid >= firstPerson && u.Uid != nobody) && filepath.IsAbs(u.Home) && u.Home != "/" && u.Home != "/root"
	})
	for i, u := range people {
		if i < maxUnderHome || filepath.Dir(u.Home) != "/home" {
			dirs = append(dirs, u.Home)
		}
	}
	return dirs
}

func describeProgram(path string) (policy.Program, error) {
	program, err := openProgram(path)
	if err != nil {
		return policy.Program{}, err
	}
	defer program.Close()
	info, err := program.Stat()
	if err != nil {
		return policy.Program{}, err
	}
	actual, err := program.Path()
	return policy.Program{Path: actual, RootOnly: CheckOwner(path, info) == nil}, err
}

// openProgram follows no magic link, which could lead to a container's /usr/bin and call it the host's. The
// exception is the /proc/PID/exe of a process of the host, by which Docker names itself even after an upgrade.
func openProgram(path string) (*mounts.Source, error) {
	var pid int
	if _, err := fmt.Sscanf(path, "/proc/%d/exe", &pid); err != nil || path != fmt.Sprintf("/proc/%d/exe", pid) {
		return mounts.Open(path, false)
	}
	own, err := mounts.OpenNamespace("/proc/self/ns/pid")
	if err != nil {
		return nil, err
	}
	defer own.Close()
	if !own.Holds(pid, "pid") {
		return nil, errors.New("it is not a process of the host")
	}
	return mounts.OpenProcessProgram(pid)
}

// fitOOMScore keeps a process from asking for a score that the shim may not
// give it. A node inside a container cannot lower one, and a runtime would fail.
func fitOOMScore(p *specs.Process) {
	if p.OOMScoreAdj == nil || *p.OOMScoreAdj >= 0 {
		return
	}
	var caps [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) == nil && caps[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0 {
		return
	}
	if own, err := sys.GetOOMScoreAdj(os.Getpid()); err == nil {
		p.OOMScoreAdj = new(max(*p.OOMScoreAdj, own))
	}
}
