package tap

import "golang.org/x/sys/unix"

const sysOpen, sysCreat = unix.SYS_OPEN, unix.SYS_CREAT
