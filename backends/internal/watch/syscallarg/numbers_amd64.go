package syscallarg

import "golang.org/x/sys/unix"

// These are the numbers of the legacy system calls that newer architectures lack.
const (
	SysOpen  = unix.SYS_OPEN
	SysCreat = unix.SYS_CREAT
	SysDup2  = unix.SYS_DUP2
)
