package runner

import "golang.org/x/sys/unix"

const auditArch, sysPoll = unix.AUDIT_ARCH_AARCH64, unix.SYS_PPOLL
