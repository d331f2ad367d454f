package integration

import (
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// hostResources lists what a container could leak: processes, mounts, interfaces, cgroups, state and sockets.
//
// A VM's jail is inside its bundle. TAP devices and nftables rules are in network namespaces, which only a process
// or a mount can keep alive. So those need no entries of their own.
func hostResources() []string {
	return slices.Concat(processes(), mountPoints(), interfaces(), cgroups(), statePaths(), sockets())
}

func processes() (items []string) {
	for _, dir := range glob("/proc/[0-9]*") {
		cmdline := strings.ReplaceAll(readFile(dir+"/cmdline"), "\x00", " ")
		// Under systemd the tests have no PID namespace, so they see kernel threads, which are children of PID 2.
		kernelThread := underSystemd && strings.Contains(readFile(dir+"/status"), "\nPPid:\t2\n")
		// A test may have restarted containerd.
		isContainerd := strings.Contains(cmdline, "/config.toml")
		if !kernelThread && !isContainerd {
			items = append(items, "process "+dir+" "+cmdline)
		}
	}
	return items
}

func mountPoints() (items []string) {
	for line := range strings.Lines(readFile("/proc/self/mountinfo")) {
		// CRI's own mounts stay until the kubelet's garbage collection.
		if point := strings.Fields(line)[4]; !strings.Contains(point, "/io.containerd.grpc.v1.cri/") {
			items = append(items, "mount "+point)
		}
	}
	return items
}

func interfaces() (items []string) {
	if suiteHasClients() {
		return nil // The clients' bridges outlive their containers.
	}
	links, _ := net.Interfaces()
	for _, link := range links {
		if link.Flags&net.FlagLoopback == 0 {
			items = append(items, "interface "+link.Name)
		}
	}
	return items
}

func cgroups() (items []string) {
	v2 := "/sys/fs/cgroup" + cgroupRoot + "/*"
	v1 := "/sys/fs/cgroup/*" + cgroupRoot + "/*"
	// A proxy's cgroup can be one level further down, beside those of a pod's containers.
	const proxies = "/*" + proxyName + "*"
	for _, path := range glob(v2, v1, v2+proxies, v1+proxies, "/sys/fs/cgroup/bulkhead.slice/*") {
		if info, err := os.Lstat(path); err == nil && info.IsDir() {
			items = append(items, "path "+path)
		}
	}
	return items
}

func statePaths() (items []string) {
	paths := glob(
		"/run/bulkhead/[^.]*/*",
		"/run/bulkhead/.runc/[^.]*/*",
		"/run/bulkhead/.g/*",
		"/run/bulkhead/.shims/*",
		"/run/bulkhead/.tmp/*",
		"/run/bulkhead/.fc/trial",
		"/run/containerd/runc/*/*",
		"/run/*/io.containerd.runtime.v2.task/*/*",
		os.TempDir()+"/c*/root/io.containerd.runtime.v2.task/*/*",
		os.TempDir()+"/pty*",
		os.TempDir()+"/runc*",
	)
	for _, path := range paths {
		items = append(items, "path "+path)
	}
	return items
}

func sockets() (items []string) {
	_ = filepath.WalkDir("/run", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case entry.Name() == "pins" || entry.Name() == "rootfs":
			return fs.SkipDir
		case entry.Type() == fs.ModeSocket && !strings.Contains(path, "containerd.sock"):
			items = append(items, "socket "+path)
		}
		return nil //nolint:nilerr // Files come and go during the walk.
	})
	return items
}

// glob returns the paths that match any of the patterns.
func glob(patterns ...string) (paths []string) {
	for _, pattern := range patterns {
		paths = append(paths, must(filepath.Glob(pattern))...)
	}
	return paths
}

// leakedSince waits a while for every resource that is not in before to go away, and returns those that stay.
func leakedSince(before []string) []string {
	deadline := time.Now().Add(time.Duration(scaled(10, 60)) * time.Second)
	for {
		leaked := slices.DeleteFunc(hostResources(), func(item string) bool { return slices.Contains(before, item) })
		if len(leaked) == 0 || time.Now().After(deadline) {
			return leaked
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (h *host) requireNoLeaks(before []string) {
	leaked := leakedSince(before)
	if len(leaked) > 0 {
		h.Errorf("left behind:\n%s", strings.Join(leaked, "\n"))
	}
	if h.Failed() {
		h.Logf("the end of containerd's log:\n%s", tail(h.log(), 1500))
	}
}
