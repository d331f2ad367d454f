package admission

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

const (
	randomTrees  = 40
	pathsPerTree = 60
)

// randomPath returns a relative path. It uses few names, so that paths and symlinks often meet.
func randomPath(random *rand.Rand) string {
	names := []string{"a", "b", "c", "d", "..", "."}
	var path []string
	for range 1 + random.IntN(4) {
		path = append(path, names[random.IntN(len(names))])
	}
	return strings.Join(path, "/")
}

// fillRandomly creates directories and symlinks under root. The targets of absolute symlinks start with prefix.
func fillRandomly(random *rand.Rand, root, prefix string) {
	dirs := []string{root}
	for range 40 {
		path := filepath.Join(dirs[random.IntN(len(dirs))], string(rune('a'+random.IntN(4))))
		// Either call fails if the name is taken, which does no harm.
		if random.IntN(2) == 0 {
			if err := os.Mkdir(path, 0o755); err == nil {
				dirs = append(dirs, path)
			}
			continue
		}
		target := randomPath(random)
		if random.IntN(2) == 0 {
			target = prefix + "/" + target
		}
		_ = os.Symlink(target, path)
	}
}

// resolveInKernel returns where openat2(2) finds path.
func resolveInKernel(dir int, path string, resolveFlags uint64) (string, error) {
	fd, err := unix.Openat2(dir, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: resolveFlags})
	if errors.Is(err, unix.EAGAIN) {
		// A rename or a mount elsewhere on the host has interrupted the lookup.
		return resolveInKernel(dir, path, resolveFlags)
	}
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	return os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
}

func TestHostPathsResolveAsInTheKernel(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	compared := 0
	for range randomTrees {
		dir := tempDir(t)
		fillRandomly(random, dir, dir)

		var resolver mounts.Resolver
		for range pathsPerTree {
			path := dir + "/" + randomPath(random)
			if want, err := resolveInKernel(unix.AT_FDCWD, path, 0); err == nil {
				require.Equal(t, want, resolver.Locate(path).Path)
				compared++
			}
		}
	}
	require.Greater(t, compared, 300)
}

func TestMountDestinationsResolveAsInTheKernel(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	admitter := newTestAdmitter(t, testPolicy+"profiles.sandboxed.mode = 'audit'")
	spec, err := ReadSpec(specDir + "ctr-plain.json")
	require.NoError(t, err)

	compared, loops := 0, 0
	for range randomTrees {
		bundle := tempDir(t)
		rootfs := filepath.Join(bundle, "rootfs")
		require.NoError(t, os.Mkdir(rootfs, 0o755))
		fillRandomly(random, rootfs, "")
		root, err := os.Open(rootfs)
		require.NoError(t, err)

		for range pathsPerTree {
			path := "/" + randomPath(random)
			spec.Mounts = []specs.Mount{{Type: "tmpfs", Destination: path}}
			result := admitter.Admit(t.Context(), policy.Request{Bundle: bundle, Spec: spec}, nil)
			result.Close()

			want, err := resolveInKernel(int(root.Fd()), path, unix.RESOLVE_IN_ROOT)
			switch {
			case err == nil:
				require.Empty(t, result.Violations, path)
				require.Equal(t, want, filepath.Join(rootfs, result.Spec.Mounts[0].Destination), path)
				compared++
			case errors.Is(err, unix.ELOOP):
				require.Contains(t, result.Refusal(), "[path.unresolved]", path)
				loops++
			}
		}
		require.NoError(t, root.Close())
	}
	require.Greater(t, compared, 400)
	require.Greater(t, loops, 100)
}
