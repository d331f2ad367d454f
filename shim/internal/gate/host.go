package gate

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/pkg/sys"
	"github.com/moby/sys/user"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// host returns the facts of this node that Create and Exec both need.
func (g *Gate) host(t *Ticket, bundle string) *policy.Host {
	h := &policy.Host{
		Locate:    t.node.Locate,
		Program:   describeProgram,
		Protected: g.ownPaths(bundle),
		Homes:     homes(),
		GPU:       unix.Access("/dev/nvidiactl", unix.F_OK) == nil,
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
func (g *Gate) ownPaths(bundle string) (paths []policy.ProtectedPath) {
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
	// A bundle is in containerd's state, and its work link leads into containerd's root.
	work, _ := os.Readlink(filepath.Join(bundle, "work"))
	for _, dir := range []string{bundle, work} {
		if root, _, ok := strings.Cut(dir, "/io.containerd.runtime.v2.task/"); ok {
			add("containerd's state", root)
		}
	}
	return paths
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
	// This follows /proc/PID/exe too, to a program that has been upgraded since it started.
	f, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		return policy.Program{}, errors.Unwrap(err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return policy.Program{}, err
	}
	actual, err := os.Readlink(fmt.Sprintf("/proc/self/fd/%d", f.Fd()))
	return policy.Program{Path: strings.TrimSuffix(actual, " (deleted)"), RootOnly: CheckOwner(path, info) == nil}, err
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
