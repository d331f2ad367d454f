package main

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

var terminalProbes = map[string]probe{
	"terminal/line-editing": withPty(func(p pty) string {
		p.press("helx\x7flo\r")
		return strconv.Quote(receive(fd(p.terminal)))
	}),
	"terminal/kill-line": withPty(func(p pty) string {
		p.press("wrong\x15right\r")
		return strconv.Quote(receive(fd(p.terminal)))
	}),
	"terminal/echo": withPty(func(p pty) string {
		p.press("hello\r")
		return strconv.Quote(p.readUntil("\n"))
	}),
	"terminal/raw": withPty(func(p pty) string {
		settings := must(unix.IoctlGetTermios(fd(p.terminal), unix.TCGETS))
		settings.Lflag &^= unix.ICANON | unix.ECHO | unix.ISIG
		check(unix.IoctlSetTermios(fd(p.terminal), unix.TCSETSF, settings))
		p.press("\x03")
		return strconv.Quote(receive(fd(p.terminal)))
	}),
	"terminal/end-of-file": withPty(func(p pty) string {
		p.press("\x04")
		return strconv.Quote(receive(fd(p.terminal)))
	}),
	"terminal/interrupt": signalFrom(func(p pty) { p.press("\x03") }),
	"terminal/suspend":   signalFrom(func(p pty) { p.press("\x1a") }),
	"terminal/hangup":    signalFrom(func(p pty) { check(p.master.Close()) }),
	"terminal/resize": signalFrom(func(p pty) {
		check(unix.IoctlSetWinsize(fd(p.master), unix.TIOCSWINSZ, &unix.Winsize{Row: 30, Col: 100}))
	}),
	"terminal/size": withPty(func(p pty) string {
		check(unix.IoctlSetWinsize(fd(p.master), unix.TIOCSWINSZ, &unix.Winsize{Row: 30, Col: 100}))
		return fmt.Sprint(*must(unix.IoctlGetWinsize(fd(p.terminal), unix.TIOCGWINSZ)))
	}),
	"terminal/dev-tty": withPty(func(p pty) string {
		cmd := p.start(sh("echo ready; echo prompt >/dev/tty; echo end"))
		defer stop(cmd)
		return strconv.Quote(p.readUntil("end"))
	}),
	"terminal/name": withPty(func(p pty) string {
		cmd := p.start(sh("echo ready; tty | tr -d 0-9; echo end"))
		defer stop(cmd)
		return strconv.Quote(p.readUntil("end"))
	}),
	"terminal/owner": withPty(func(p pty) string {
		s := stat(p.terminal.Name())
		return fmt.Sprintf("%d:%d %o", s.Uid, s.Gid, s.Mode)
	}),
}

type pty struct{ master, terminal *os.File }

func withPty(use func(pty) string) probe {
	return func() string {
		master := must(os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0))
		defer master.Close()
		check(unix.IoctlSetPointerInt(fd(master), unix.TIOCSPTLCK, 0))
		number := must(unix.IoctlGetUint32(fd(master), unix.TIOCGPTN))
		terminal := must(os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0))
		defer terminal.Close()
		return use(pty{master, terminal})
	}
}

// signalFrom returns a probe of which signal an action sends to the terminal's foreground process.
func signalFrom(action func(pty)) probe {
	return withPty(func(p pty) string {
		cmd := p.start(child("await-signal"))
		action(p)
		check(cmd.Wait())
		return read("signal")
	})
}

func (p pty) press(keys string) { must(p.master.WriteString(keys)) }

// readUntil reads the screen one byte at a time, so that it leaves what follows the text.
func (p pty) readUntil(text string) (screen string) {
	for next := make([]byte, 1); !strings.HasSuffix(screen, text); screen += string(next) {
		must(p.master.Read(next))
	}
	return screen
}

// start runs a command in a session of the terminal, and waits for it to print ready.
func (p pty) start(cmd *exec.Cmd) *exec.Cmd {
	cmd.Stdin, cmd.Stdout, cmd.Stderr = p.terminal, p.terminal, p.terminal
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	check(cmd.Start())
	p.readUntil("ready\r\n")
	return cmd
}
