package main

import (
	"fmt"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"
)

var signalProbes = map[string]probe{
	"signal/trap":    func() string { return output(sh("trap 'echo caught' USR1; kill -USR1 $$; echo after")) },
	"signal/default": func() string { return output(sh("kill -TERM $$; echo after")) },
	"signal/ignored": func() string { return output(sh("trap '' HUP; sh -c 'kill -HUP $$; echo inherited'")) },
	"signal/pipe":    func() string { return output(sh("set -o pipefail; yes | head -n 1")) },
	"signal/stop-and-continue": func() string {
		cmd := sleeper()
		defer stop(cmd)
		check(cmd.Process.Signal(unix.SIGSTOP))
		stopped := waitFor(cmd.Process.Pid, unix.WUNTRACED).Stopped()
		check(cmd.Process.Signal(unix.SIGCONT))
		return fmt.Sprintln(stopped, waitFor(cmd.Process.Pid, unix.WCONTINUED).Continued())
	},
	"signal/group": func() string {
		cmd := sleeper()
		check(unix.Kill(-cmd.Process.Pid, unix.SIGTERM))
		return outcome(cmd.Wait())
	},
	"signal/alarm": func() string {
		caught := make(chan os.Signal, 1)
		signal.Notify(caught, unix.SIGALRM)
		defer signal.Stop(caught)
		must(unix.Setitimer(unix.ItimerReal, unix.MakeItimerval(0, time.Millisecond)))
		return (<-caught).String()
	},
	"signal/other-user": func() string { return output(asUser(sh("kill -0 $PPID"))) },
	"signal/term-init":  func() string { return output(sh("kill -TERM 1; sleep 0.1; cat /proc/1/comm")) },
	"signal/kill-init":  func() string { return output(sh("kill -KILL 1; sleep 0.1; cat /proc/1/comm")) },
}
