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
	"terminal/interrupt": withPty(func(p pty) string {
		cmd := p.start("echo ready; read line")
		p.press("\x03")
		return outcome(cmd.Wait())
	}),
	"terminal/suspend": withPty(func(p pty) string {
		cmd := p.start("trap 'exit 20' TSTP; echo ready; for i in $(seq 100); do sleep 0.05 & wait; done")
		p.press("\x1a")
		return outcome(cmd.Wait())
	}),
	"terminal/resize": withPty(func(p pty) string {
		cmd := p.start("trap 'stty size >size; exit' WINCH; echo ready; for i in $(seq 100); do sleep 0.05; done")
		check(unix.IoctlSetWinsize(fd(p.master), unix.TIOCSWINSZ, &unix.Winsize{Row: 30, Col: 100}))
		check(cmd.Wait())
		return read("size")
	}),
	"terminal/hangup": withPty(func(p pty) string {
		cmd := p.start("echo ready; exec sleep 5")
		check(p.master.Close())
		return outcome(cmd.Wait())
	}),
	"terminal/dev-tty": withPty(func(p pty) string {
		cmd := p.start("echo ready; echo prompt >/dev/tty; echo end")
		defer stop(cmd)
		return strconv.Quote(p.readUntil("end"))
	}),
	"terminal/name": withPty(func(p pty) string {
		cmd := p.start("echo ready; tty | tr -d 0-9; echo end")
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

func (p pty) press(keys string) { must(p.master.WriteString(keys)) }

// readUntil reads the screen one byte at a time, so that it leaves what follows the text.
func (p pty) readUntil(text string) (screen string) {
	for next := make([]byte, 1); !strings.HasSuffix(screen, text); screen += string(next) {
		must(p.master.Read(next))
	}
	return screen
}

// start runs a script in a session of the terminal, and waits for it to print ready.
func (p pty) start(script string) *exec.Cmd {
	cmd := sh(script)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = p.terminal, p.terminal, p.terminal
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	check(cmd.Start())
	p.readUntil("ready\r\n")
	return cmd
}
