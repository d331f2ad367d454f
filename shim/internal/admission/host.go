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

	"github.com/moby/sys/user"
	"github.com/moby/sys/userns"
	"github.com/pelletier/go-toml/v2"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// host returns the facts about this host that the policy needs for both Create and Exec. sources holds the mount
// sources that are open, and may be filled while the policy runs.
func (a *Admitter) host(resolver *mounts.Resolver, sources map[int]*mounts.Source, bundle string) *policy.Host {
	return &policy.Host{
		Locate:           resolver.Locate,
		Links:            resolver.Links,
		Layers:           resolver.Layers,
		VerifyLayers:     resolver.VerifyLayers,
		File:             mounts.File,
		Program:          describeProgram,
		Drivers:          charDrivers(),
		DeviceDriver:     sysfs("/sys").deviceDriver,
		NerdctlDataRoot:  nerdctlDataRoot,
		NerdctlLogConfig: nerdctlLogConfig,
		DockerConfig:     dockerConfig,
		ServiceHomes:     sync.OnceValue(serviceHomeDirs),

		Protected:       a.runtimePaths(bundle),
		Homes:           homeDirs(),
		SearchPath:      searchPath(),
		GPU:             unix.Access("/dev/nvidiactl", unix.F_OK) == nil,
		ContainerdDirs:  containerdDirs(bundle),
		InUserNamespace: userns.RunningInUserNS(),

		Entry: func(mount int, path string) (policy.Entry, error) {
			if source := sources[mount]; source != nil {
				return source.Entry(path)
			}
			return policy.Entry{}, fs.ErrNotExist
		},
		Module: func(mount int, path string) bool {
			source := sources[mount]
			return source != nil && source.IsModule(path)
		},
		Header: func(mount int, path string) []byte {
			if source := sources[mount]; source != nil {
				return source.Header(path)
			}
			return nil
		},
		Interpreter: func(mount int, path string) string {
			if source := sources[mount]; source != nil {
				return source.Interpreter(path)
			}
			return ""
		},
	}
}

// Protects is [policy.Plan.Protects] on this host.
func Protects(plan *policy.Plan, file string) bool {
	var resolver mounts.Resolver
	return plan.Protects(&policy.Host{Locate: resolver.Locate, Links: resolver.Links}, file) && resolver.Err() == nil
}

// searchPath returns the absolute directories in PATH, which the shim inherits from containerd.
func searchPath() []string {
	var dirs []string
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if filepath.IsAbs(dir) {
			dirs = append(dirs, filepath.Clean(dir))
		}
	}
	return dirs
}

// runtimePaths returns bulkhead's and containerd's own files, wherever this host keeps them.
func (a *Admitter) runtimePaths(bundle string) []policy.ProtectedPath {
	var paths []policy.ProtectedPath
	add := func(what, path string) {
		if filepath.IsAbs(path) {
			paths = append(paths, policy.ProtectedPath{Path: filepath.Clean(path), What: what})
		}
	}

	add("bulkhead's policy", a.Policy.Path)
	if self, err := os.Executable(); err == nil {
		add("bulkhead's programs", filepath.Dir(self))
		add("bulkhead's runsc and guest images", filepath.Join(filepath.Dir(self), "..", "lib", "bulkhead"))
	}
	for _, socket := range a.Sockets {
		add("a runtime socket", strings.TrimPrefix(socket, "unix://"))
	}
	for _, dir := range containerdDirs(bundle) {
		add("containerd's state", dir)
	}
	return paths
}

// containerdDirs derives containerd's state and root directories from a bundle. The bundle is in the state directory,
// and its `work` symlink points into the root directory.
func containerdDirs(bundle string) []string {
	var dirs []string
	work, _ := os.Readlink(filepath.Join(bundle, "work"))
	for _, dir := range []string{bundle, work} {
		parent, _, found := strings.Cut(dir, "/io.containerd.runtime.v2.task/")
		if found && filepath.IsAbs(parent) {
			dirs = append(dirs, parent)
		}
	}
	return dirs
}

// nerdctlDataRoot returns the data_root in nerdctl's configuration, or "". Errors are ignored, because nerdctl itself
// does not run with a file that it cannot parse.
func nerdctlDataRoot() string {
	var config struct {
		DataRoot string `toml:"data_root"`
	}
	text, _ := os.ReadFile("/etc/nerdctl/nerdctl.toml")
	_ = toml.Unmarshal(text, &config)
	return config.DataRoot
}

// nerdctlLogConfig returns the log-config.json in nerdctl's directory for a container, or nil if there is none.
func nerdctlLogConfig(stateDir string) ([]byte, error) {
	const maxSize = 1 << 20
	data, _, err := readFile(filepath.Join(stateDir, "log-config.json"), maxSize)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
}

// dockerConfig implements [policy.Host.DockerConfig].
func dockerConfig(containerDir string) ([]byte, error) {
	const maxSize = 16 << 20
	data, _, err := readFile(filepath.Join(containerDir, "config.v2.json"), maxSize)
	return data, err
}

// charDrivers returns a function that looks up the drivers for a major number of character devices. It reads
// /proc/devices on first use. If that fails, it knows no driver.
func charDrivers() func(major int64) []string {
	read := sync.OnceValue(func() map[int64][]string {
		text, _ := os.ReadFile("/proc/devices")
		return parseCharDrivers(string(text))
	})
	return func(major int64) []string { return read()[major] }
}

func parseCharDrivers(text string) map[int64][]string {
	drivers := map[int64][]string{}
	charSection, _, _ := strings.Cut(text, "Block devices:")
	for line := range strings.Lines(charSection) {
		number, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		if major, err := strconv.ParseInt(number, 10, 64); err == nil {
			drivers[major] = append(drivers[major], name)
		}
	}
	return drivers
}

// sysfs is the path at which sysfs is mounted.
type sysfs string

// deviceDriver implements [policy.Host.DeviceDriver].
func (s sysfs) deviceDriver(number policy.DeviceNumber) (string, error) {
	// mknod(2) cuts a larger minor short, so it would make a node for some other device.
	const maxMinor = 1<<20 - 1
	devices := filepath.Join(string(s), "dev/char")
	if number.Minor > maxMinor || unix.Access(devices, unix.X_OK) != nil {
		return "", errors.ErrUnsupported
	}

	device := fmt.Sprintf("%s/%d:%d", devices, number.Major, number.Minor)
	if _, err := os.Stat(device); err != nil {
		return "", err
	}
	driver, err := os.Readlink(device + "/device/driver")
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return filepath.Base(driver), err
}

// homeDirs returns the home directories of the login users in /etc/passwd. The policy protects those under /home by
// their path even when they are not listed, so a long list is cut short there.
func homeDirs() []string {
	const maxUnderHome = 64
	users, _ := user.ParsePasswdFileFilter("/etc/passwd", func(u user.User) bool {
		return isLoginUser(u) && filepath.IsAbs(u.Home) && u.Home != "/" && u.Home != "/root"
	})

	var dirs []string
	for i, u := range users {
		if i < maxUnderHome || filepath.Dir(u.Home) != "/home" {
			dirs = append(dirs, u.Home)
		}
	}
	return dirs
}

// serviceHomeDirs returns the home directories of the other users in /etc/passwd.
func serviceHomeDirs() []string {
	users, _ := user.ParsePasswdFileFilter("/etc/passwd", func(u user.User) bool {
		return !isLoginUser(u) && filepath.IsAbs(u.Home)
	})
	var dirs []string
	for _, u := range users {
		dirs = append(dirs, u.Home)
	}
	return dirs
}

func isLoginUser(u user.User) bool {
	const firstLoginUID, nobodyUID = 1000, 65534
	return u.Uid == 0 || (u.Uid >= firstLoginUID && u.Uid != nobodyUID)
}
