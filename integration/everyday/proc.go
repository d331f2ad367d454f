package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

var procProbes = map[string]probe{
	"proc/exe-and-cwd": func() string { return must(os.Readlink("/proc/self/exe")) + " " + must(os.Readlink("/proc/self/cwd")) },
	"proc/cmdline-and-environ": func() string {
		cmd := sleeper()
		defer stop(cmd)
		dir := fmt.Sprint("/proc/", cmd.Process.Pid)
		return strconv.Quote(read(dir+"/cmdline") + read(dir+"/environ"))
	},
	"proc/descriptors": func() string {
		return output(sh("exec 5>file; readlink /proc/$$/fd/5; echo again >/dev/fd/5; cat file"))
	},
	"proc/fdinfo": func() string {
		f := create("file", "")
		defer f.Close()
		return missing(fmt.Sprint("/proc/self/fdinfo/", fd(f)), "pos:", "flags:")
	},
	"proc/ps":          func() string { return output(sh("ps -o pid,user,args | grep '^ *1 ' | tr -s ' '")) },
	"proc/status":      func() string { return missing("/proc/self/status", "State:", "PPid:", "Uid:", "VmRSS:", "Threads:") },
	"proc/peak-memory": func() string { return missing("/proc/self/status", "VmHWM:", "VmPeak:") },
	"proc/stat":        func() string { return fmt.Sprint(len(strings.Fields(read("/proc/self/stat"))), " fields") },
	"proc/maps":        func() string { return missing("/proc/self/maps", "[stack]", must(os.Executable())) },
	"proc/limits":      func() string { return missing("/proc/self/limits", "Max open files") },
	"proc/meminfo":     func() string { return missing("/proc/meminfo", "MemTotal:", "MemAvailable:", "Cached:", "SwapFree:") },
	"proc/cpuinfo":     func() string { return missing("/proc/cpuinfo", "processor") },
	"proc/cpu-usage": func() string {
		total, _, _ := strings.Cut(read("/proc/stat"), "\n")
		return fmt.Sprint("counted: ", strings.ContainsAny(total, "123456789"))
	},
	"proc/mounts":        func() string { return missing("/proc/self/mountinfo", " / ", " /proc ", " /dev/shm ", " /work ") },
	"proc/uptime":        func() string { return fmt.Sprint(len(strings.Fields(read("/proc/uptime") + read("/proc/loadavg")))) },
	"proc/boot-id":       func() string { return fmt.Sprint(len(read("/proc/sys/kernel/random/boot_id"))) },
	"proc/inotify-limit": func() string { return outcomeOf(os.ReadFile("/proc/sys/fs/inotify/max_user_watches")) },
	"proc/oom-score":     func() string { return output(sh("echo 1000 >/proc/$$/oom_score_adj; cat /proc/$$/oom_score_adj")) },
	"proc/sysctl-write": func() string {
		const path = "/proc/sys/net/ipv4/ip_local_port_range" // This belongs to the container's network namespace.
		return fmt.Sprint("allowed: ", os.WriteFile(path, []byte(read(path)), 0) == nil)
	},
}

// missing lists the texts that a file lacks.
func missing(path string, texts ...string) string {
	contents := read(path)
	var absent []string
	for _, text := range texts {
		if !strings.Contains(contents, text) {
			absent = append(absent, text)
		}
	}
	return fmt.Sprint("missing ", absent)
}
