package main

import (
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// sharedProbes use a directory together with a peer: the host, or another container of the pod.
var sharedProbes = map[string]probe{
	"reads": func() string {
		write("file", "contents")
		return ask("read")
	},
	"rewrites": func() string {
		write("file", "old")
		read("file")
		ask("write")
		return settled("new contents", func() string { return read("file") })
	},
	"replaces": func() string {
		write("file", "old")
		read("file")
		ask("replace")
		return settled("new contents", func() string { return read("file") })
	},
	"creates": func() string {
		exists := func() string { return outcomeOf(os.Stat("file")) }
		before := exists()
		ask("write")
		return before + " " + settled("ok", exists)
	},
	"edits-polled": func() string {
		write("file", "old")
		check(os.Chtimes("file", longAgo, longAgo))
		changed := func() string { return fmt.Sprint(stat("file").Mtim.Sec > longAgo.Unix()) }
		before := changed()
		ask("write")
		return before + " " + settled("true", changed)
	},
	"edits-watched": func() string {
		write("file", "old")
		events := watch()
		ask("write")
		return events()
	},
	"holds-flock":      func() string { return contendWithPeer("flock") },
	"holds-fcntl-lock": func() string { return contendWithPeer("fcntl") },
	"holds-mkdir-lock": func() string { return ask("mkdir") + " " + outcome(os.Mkdir("lock", 0o755)) },
	"connects": func() string {
		listener := must(net.Listen("unix", "socket"))
		defer listener.Close()
		return ask("connect")
	},
	"listens": func() string {
		defer ask("release")
		return ask("listen") + " " + settled("ok", connect)
	},
	"writes-fifo": func() string {
		check(unix.Mkfifo("fifo", 0o600))
		f := must(os.OpenFile("fifo", os.O_RDWR, 0))
		defer f.Close()
		return ask("open-fifo")
	},
	"reads-mapped": func() string {
		f := create("file", "old contents")
		defer f.Close()
		memory := must(unix.Mmap(fd(f), 0, 12, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
		copy(memory, "new")
		result := ask("read")
		check(unix.Munmap(memory))
		return result
	},
}

// release ends what the peer's last action holds.
var release = func() error { return nil }

var peerActions = map[string]probe{
	"read":  func() string { return read("file") },
	"write": func() string { return outcome(os.WriteFile("file", []byte("new contents"), 0o600)) },
	"replace": func() string {
		write("new", "new contents")
		return outcome(os.Rename("new", "file"))
	},
	"mkdir":      func() string { return outcome(os.Mkdir("lock", 0o755)) },
	"take-flock": func() string { return hold("flock") },
	"take-fcntl": func() string { return hold("fcntl") },
	"connect":    connect,
	"listen": func() string {
		release = must(net.Listen("unix", "socket")).Close
		return "ok"
	},
	"open-fifo": func() string { return outcomeOf(os.OpenFile("fifo", os.O_WRONLY|unix.O_NONBLOCK, 0)) },
	"release":   func() string { return outcome(release()) },
}

// ask has the peer do one of peerActions, and returns the result.
func ask(action string) string {
	fmt.Println("?", action)
	requests.Scan()
	return requests.Text()
}

// settled returns what look sees once a cache that lasts for a second has expired. Whether the first look is early
// enough to hit such a cache depends on the machine's speed, so that must not show in the result.
func settled(want string, look func() string) string {
	if look() == want {
		return want
	}
	time.Sleep(1200 * time.Millisecond)
	return look()
}

func connect() string { return outcomeOf(net.Dial("unix", "socket")) }

func hold(kind string) string {
	f := must(os.OpenFile("file", os.O_RDWR, 0))
	release = f.Close
	return outcome(tryLock(kind, f))
}

func contendWithPeer(kind string) string {
	f := create("file", "")
	defer f.Close()
	defer ask("release")
	return ask("take-"+kind) + " " + outcome(tryLock(kind, f))
}
