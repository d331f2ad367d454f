package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// fileProbes run once in each kind of directory: the root filesystem, /tmp, a bind mount and a pod's volume.
var fileProbes = map[string]probe{
	"append": func() string {
		write("file", "one ")
		f := must(os.OpenFile("file", os.O_WRONLY|os.O_APPEND, 0))
		defer f.Close()
		write("file", "one two ")
		must(f.WriteString("three"))
		return read("file")
	},
	"truncate": func() string {
		write("file", "contents")
		check(os.Truncate("file", 3))
		check(os.Truncate("file", 5))
		return strconv.Quote(read("file"))
	},
	"exclusive-create": func() string {
		write("file", "")
		return outcomeOf(os.OpenFile("file", os.O_CREATE|os.O_EXCL, 0o600))
	},
	"rename-over-open": func() string {
		f := create("file", "old")
		defer f.Close()
		write("new", "new")
		check(os.Rename("new", "file"))
		return string(must(io.ReadAll(f))) + " " + read("file")
	},
	"rename-directory": func() string {
		check(os.MkdirAll("a/b", 0o755))
		check(os.MkdirAll("full/c", 0o755))
		write("a/b/file", "moved")
		check(unix.Rename("a", "z"))
		return read("z/b/file") + " " + outcome(unix.Rename("z", "full"))
	},
	"rename-noreplace": func() string {
		write("a", "")
		write("b", "")
		return renameWith(unix.RENAME_NOREPLACE, "a", "b") + " " + renameWith(unix.RENAME_NOREPLACE, "a", "c")
	},
	"rename-exchange": func() string {
		write("a", "a")
		write("b", "b")
		return renameWith(unix.RENAME_EXCHANGE, "a", "b") + " " + read("a")
	},
	"hard-link": func() string {
		write("a", "old")
		check(os.Link("a", "b"))
		write("b", "new")
		return fmt.Sprintln(read("a"), stat("a").Nlink, stat("a").Ino == stat("b").Ino)
	},
	"symlink": func() string {
		check(os.Symlink("target", "link"))
		check(os.Symlink("loop", "loop"))
		write("link", "through")
		return fmt.Sprintln(must(os.Readlink("link")), read("target"), outcomeOf(os.Open("loop")))
	},
	"unlinked-read": func() string {
		f := create("file", "kept")
		defer f.Close()
		check(os.Remove("file"))
		return string(must(io.ReadAll(f)))
	},
	"unlinked-stat": func() string {
		f := create("file", "kept")
		defer f.Close()
		check(os.Remove("file"))
		var s unix.Stat_t
		check(unix.Fstat(fd(f), &s))
		return fmt.Sprintln("size", s.Size, "links", s.Nlink)
	},
	"tmpfile": func() string {
		f := must(os.OpenFile(".", os.O_RDWR|unix.O_TMPFILE, 0o600))
		defer f.Close()
		must(f.WriteString("named later"))
		check(unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", fd(f)), unix.AT_FDCWD, "file", unix.AT_SYMLINK_FOLLOW))
		return read("file")
	},
	"modes": func() string {
		defer unix.Umask(unix.Umask(0o027))
		check(unix.Mkdir("dir", 0o1777))
		write("file", "")
		check(unix.Chmod("file", 0o4751))
		return fmt.Sprintf("%o %o", stat("dir").Mode, stat("file").Mode)
	},
	"chown": func() string {
		write("file", "")
		check(unix.Chmod("file", 0o4755))
		check(os.Chown("file", 12, 34))
		s := stat("file")
		return fmt.Sprintf("%d:%d %o", s.Uid, s.Gid, s.Mode)
	},
	"setgid-directory": func() string {
		check(os.Chown(".", 0, 34))
		check(unix.Chmod(".", 0o2775))
		check(os.Mkdir("dir", 0o755))
		write("file", "")
		return fmt.Sprintln(stat("file").Gid, stat("dir").Gid, stat("dir").Mode&unix.S_ISGID != 0)
	},
	"permissions": func() string {
		check(unix.Chmod(".", 0o1777))
		write("secret", "")
		check(unix.Chmod("secret", 0o600))
		return output(asUser(sh("true <secret || echo unreadable; rm -f secret || echo sticky; :>own; stat -c %u:%g own")))
	},
	"set-times": func() string {
		write("file", "")
		check(os.Chtimes("file", longAgo, longAgo))
		return must(os.Stat("file")).ModTime().UTC().String()
	},
	"write-updates-mtime": func() string {
		write("file", "")
		check(os.Chtimes("file", longAgo, longAgo))
		check(os.Chtimes(".", longAgo, longAgo))
		write("file", "new")
		write("other", "")
		return fmt.Sprintln(stat("file").Mtim.Sec > longAgo.Unix(), stat(".").Mtim.Sec > longAgo.Unix())
	},
	"xattr": func() string {
		write("file", "")
		check(unix.Setxattr("file", "user.name", []byte("value"), 0))
		value := make([]byte, 16)
		return string(value[:must(unix.Getxattr("file", "user.name", value))])
	},
	"fallocate": func() string {
		f := create("file", "")
		defer f.Close()
		check(unix.Fallocate(fd(f), 0, 0, 8192))
		return fmt.Sprint(stat("file").Size)
	},
	"punch-hole": func() string {
		f := create("file", "contents")
		defer f.Close()
		check(unix.Fallocate(fd(f), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, 4))
		return strconv.Quote(read("file"))
	},
	"sparse": func() string {
		f := create("file", "")
		defer f.Close()
		must(f.WriteAt([]byte("end"), 5<<30))
		check(f.Sync())
		defer os.Remove("file")
		return fmt.Sprintln(stat("file").Size, stat("file").Blocks*512 < 1<<30)
	},
	"fsync": func() string {
		f := create("file", "contents")
		defer f.Close()
		dir := must(os.Open("."))
		defer dir.Close()
		return fmt.Sprintln(outcome(f.Sync()), outcome(unix.Fdatasync(fd(f))), outcome(dir.Sync()))
	},
	"mmap": func() string {
		f := create("file", "old old")
		defer f.Close()
		memory := must(unix.Mmap(fd(f), 0, 7, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
		copy(memory, "map")
		must(f.WriteAt([]byte("put"), 4))
		result := string(memory) + ", " + read("file")
		check(unix.Munmap(memory))
		return result
	},
	"sendfile": func() string {
		from, to := create("from", "contents"), create("to", "")
		defer from.Close()
		defer to.Close()
		must(unix.Sendfile(fd(to), fd(from), nil, 8))
		return read("to")
	},
	"copy-file-range": func() string {
		from, to := create("from", "contents"), create("to", "")
		defer from.Close()
		defer to.Close()
		must(unix.CopyFileRange(fd(from), nil, fd(to), nil, 8, 0))
		return read("to")
	},
	"list": func() string {
		write("é name", "")
		check(os.Mkdir("dir", 0o755))
		check(os.Symlink("dir", "link"))
		return fmt.Sprint(must(os.ReadDir(".")))
	},
	"long-name": func() string {
		write(fmt.Sprintf("%0255d", 0), "")
		return outcomeOf(os.Create(fmt.Sprintf("%0256d", 0)))
	},
	"execute": func() string {
		write("script", "#!/bin/sh\necho ran")
		before := output(exec.Command("./script"))
		check(unix.Chmod("script", 0o755))
		return before + " " + output(exec.Command("./script"))
	},
	"fifo": func() string {
		check(unix.Mkfifo("fifo", 0o600))
		f := must(os.OpenFile("fifo", os.O_RDWR, 0))
		defer f.Close()
		write("fifo", "through")
		return receive(fd(f))
	},
	"socket": func() string { return exchange(must(net.Listen("unix", "socket"))) },
	"inotify": func() string {
		events := watch()
		write("file", "contents")
		check(os.Rename("file", "moved"))
		check(os.Remove("moved"))
		return events()
	},
	"flock":      func() string { return contend("flock") },
	"fcntl-lock": func() string { return contend("fcntl") },
	"ofd-lock":   func() string { return contend("ofd") },
}

var longAgo = time.Unix(1e9, 123456789)

func renameWith(flags uint, from, to string) string {
	return outcome(unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, flags))
}

func tryLock(kind string, f *os.File) error {
	if kind == "flock" {
		return unix.Flock(fd(f), unix.LOCK_EX|unix.LOCK_NB)
	}
	command := map[string]int{"fcntl": unix.F_SETLK, "ofd": unix.F_OFD_SETLK}[kind]
	return unix.FcntlFlock(f.Fd(), command, &unix.Flock_t{Type: unix.F_WRLCK})
}

// contend has another process ask for a lock that this one holds.
func contend(kind string) string {
	f := create("file", "")
	defer f.Close()
	check(tryLock(kind, f))
	return output(child("lock", kind))
}

// watch watches the working directory, and returns a function that lists the events since. A kernel queues an event
// before the call that causes it returns, so there is nothing to wait for.
func watch() (events func() string) {
	watcher := must(unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC))
	must(unix.InotifyAddWatch(watcher, ".", unix.IN_CREATE|unix.IN_CLOSE_WRITE|unix.IN_MOVE|unix.IN_DELETE))
	return func() string {
		defer unix.Close(watcher)
		queue := make([]byte, 4096)
		size, err := unix.Read(watcher, queue)
		if err != nil {
			return "no events"
		}
		var masks []uint32
		for queue = queue[:size]; len(queue) > 0; {
			var event unix.InotifyEvent
			queue = queue[must(binary.Decode(queue, binary.NativeEndian, &event)):]
			queue = queue[event.Len:]
			masks = append(masks, event.Mask)
		}
		return fmt.Sprintf("events %#x", masks)
	}
}
