package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"

	"golang.org/x/sys/unix"
)

// limitProbes expect a memory limit of 256 MiB, and a limit of 200 processes or none.
var limitProbes = map[string]probe{
	"limit/open-files": func() string { return output(sh("ulimit -n; ulimit -Hn; ulimit -n 3; cat /etc/passwd")) },
	"limit/file-size":  func() string { return output(sh("ulimit -c 0; ulimit -f 1; head -c 2000 /dev/zero >f; wc -c <f")) },
	"limit/address-space": func() string {
		return output(sh("ulimit -v 20000; dd if=/dev/zero of=/dev/null bs=64M count=1"))
	},
	"limit/raise": func() string { return output(sh("ulimit -n 100; ulimit -n 200")) },
	"limit/long-arguments": func() string {
		return outcome(sh(": "+strings.Repeat("x", 100<<10)).Run()) + " " + outcome(sh(strings.Repeat("x", 3<<20)).Run())
	},
	"limit/shm-size": func() string {
		var fs unix.Statfs_t
		check(unix.Statfs("/dev/shm", &fs))
		return fmt.Sprint(int64(fs.Blocks)*fs.Bsize>>20, " MiB")
	},
	"limit/reserve": func() string {
		return outcome(unix.Munmap(must(unix.Mmap(-1, 0, 64<<30, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))))
	},
	"limit/cgroup-memory": func() string {
		return firstOf("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
	},
	"limit/cgroup-cpu": func() string {
		return strings.Fields(firstOf("/sys/fs/cgroup/cpu.max", "/sys/fs/cgroup/cpu/cpu.cfs_quota_us"))[0]
	},
	"limit/total-memory": func() string {
		var info unix.Sysinfo_t
		check(unix.Sysinfo(&info))
		return fmt.Sprint("over 1 GiB: ", info.Totalram*uint64(info.Unit) > 1<<30)
	},
	"limit/threads-within": func() string { return output(child("threads", "100")) },
	"limit/threads-beyond": func() string { return output(child("threads", "300")) },
	"limit/memory-within":  func() string { return output(allocate("64M")) },
	"limit/memory-beyond":  func() string { return output(allocate("300M")) },
}

// firstOf reads the first of the files that exists, as a language's runtime does to support both cgroup versions.
func firstOf(paths ...string) string {
	for _, path := range paths {
		if data, err := os.ReadFile(path); err == nil {
			return string(data)
		}
	}
	panic(fmt.Sprint("none of ", paths))
}

// allocate returns a command that fills a buffer in one system call, which is quick in an emulated host too.
func allocate(size string) *exec.Cmd {
	return exec.Command("/bin/dd", "if=/dev/zero", "of=/dev/null", "count=1", "bs="+size)
}
