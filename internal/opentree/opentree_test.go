package opentree

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// setUp moves the test into a mount namespace of its own. It returns a source directory that has a tmpfs on "sub" with
// the file "sub/file", and an empty target directory.
func setUp(t *testing.T) (source, target string) {
	t.Helper()
	// The thread is never unlocked, so it exits with the test and takes the namespace with it.
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		t.Skipf("a mount namespace needs CAP_SYS_ADMIN: %v", err)
	}
	check(t, unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, ""))

	dir := t.TempDir()
	check(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })

	source = filepath.Join(dir, "source")
	target = filepath.Join(dir, "target")
	check(t, os.Mkdir(target, 0o700))
	check(t, os.MkdirAll(source+"/sub", 0o700))
	check(t, unix.Mount("tmpfs", source+"/sub", "tmpfs", 0, ""))
	check(t, os.WriteFile(source+"/sub/file", nil, 0o600))
	return source, target
}

func TestRestrictCoversSubmountsAndSparesTheSource(t *testing.T) {
	source, target := setUp(t)
	tree, err := Clone(source, true)
	check(t, err)
	check(t, tree.Restrict(Restrictions{ReadOnly: true, Private: true}))
	check(t, tree.Attach(target))
	check(t, tree.Close())

	const want = unix.ST_NOSUID | unix.ST_NODEV | unix.ST_NOEXEC | unix.ST_RDONLY
	var stat unix.Statfs_t
	check(t, unix.Statfs(target+"/sub/file", &stat))
	if stat.Flags&want != want {
		t.Errorf("the submount's flags are %#x, want %#x set", stat.Flags, want)
	}
	check(t, os.WriteFile(source+"/sub/file", []byte("still writable"), 0o600))
}

func TestCloneFDWithoutSubmounts(t *testing.T) {
	source, target := setUp(t)
	fd, err := unix.Open(source, unix.O_PATH|unix.O_CLOEXEC, 0)
	check(t, err)
	defer unix.Close(fd)

	tree, err := CloneFD(fd, false)
	check(t, err)
	defer tree.Close()
	check(t, tree.Attach(target))

	if entries, err := os.ReadDir(target + "/sub"); err != nil || len(entries) != 0 {
		t.Errorf("sub holds %v, %v; want an empty directory", entries, err)
	}
}

func TestOnlyAttachFollowFollowsASymlink(t *testing.T) {
	source, target := setUp(t)
	link := target + "-link"
	check(t, os.Symlink(target, link))
	tree, err := Clone(source, true)
	check(t, err)
	defer tree.Close()

	if err := tree.Attach(link); err == nil {
		t.Fatal("Attach mounted a directory through a symlink")
	}
	check(t, tree.AttachFollow(link))
	_, err = os.Stat(target + "/sub/file")
	check(t, err)
}

func TestCloneReportsTheErrno(t *testing.T) {
	_, err := Clone(filepath.Join(t.TempDir(), "missing"), false)
	var errno unix.Errno
	if !errors.As(err, &errno) {
		t.Errorf("got %v, want an errno", err)
	}
}
