package runner

import "golang.org/x/sys/unix"

// archSyscalls are the allowed system calls that not every architecture has.
var archSyscalls = []int{unix.SYS_POLL}
