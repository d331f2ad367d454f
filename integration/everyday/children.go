package main

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// children are the parts of probes that need a process of their own.
var children = map[string]probe{
	"euid": func() string { return fmt.Sprint("euid ", os.Geteuid()) },
	"chroot": func() string {
		return outcome(unix.Chroot("."))
	},
	"listen": func() string { return outcomeOf(net.Listen("tcp4", "127.0.0.1:80")) },
	"dial":   func() string { return outcomeOf(net.Dial("unix", os.Args[3])) },
	"lock":   func() string { return outcome(tryLock(os.Args[3], must(os.OpenFile("file", os.O_RDWR, 0)))) },
	"await-signal": func() string {
		caught := make(chan os.Signal, 1)
		signal.Notify(caught, unix.SIGINT, unix.SIGTSTP, unix.SIGHUP, unix.SIGWINCH)
		fmt.Println("ready")
		write("signal", (<-caught).String())
		return ""
	},
	"seccomp": func() string {
		runtime.LockOSThread()
		filter := []unix.SockFilter{
			{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // The system call's number is at offset 0.
			{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_UNAME, Jf: 1},
			{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
			{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
		}
		check(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
		check(loadFilter(filter))
		return outcome(unix.Uname(&unix.Utsname{}))
	},
	"threads": func() string {
		var started sync.WaitGroup
		for range must(strconv.Atoi(os.Args[3])) {
			started.Add(1)
			go func() {
				runtime.LockOSThread()
				started.Done()
				select {}
			}()
		}
		started.Wait()
		return "started"
	},
}

func child(args ...string) *exec.Cmd {
	return exec.Command(must(os.Executable()), append([]string{"child"}, args...)...)
}

func sh(script string) *exec.Cmd { return exec.Command("/bin/sh", "-c", script) }

// asUser makes a command run as the image's user who is not root.
func asUser(cmd *exec.Cmd) *exec.Cmd {
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 1000, Gid: 1000, Groups: []uint32{2000}}}
	return cmd
}

// output runs a command, and returns its stdout and how it ended.
func output(cmd *exec.Cmd) string {
	text, err := cmd.Output()
	return strings.TrimSpace(string(text)) + " (" + outcome(err) + ")"
}

// sleeper starts a process that has finished execve(2), and waits for input that never comes.
func sleeper() *exec.Cmd {
	cmd := sh("echo; read line")
	cmd.Env = []string{"NAME=value"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	must(cmd.StdinPipe())
	stdout := must(cmd.StdoutPipe())
	check(cmd.Start())
	must(bufio.NewReader(stdout).ReadString('\n'))
	return cmd
}

func stop(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

// waitFor returns the next change in a child's state.
func waitFor(pid, options int) (status unix.WaitStatus) {
	must(retry(func() (int, error) { return unix.Wait4(pid, &status, options, nil) }))
	return status
}
