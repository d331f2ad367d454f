package runner

import "golang.org/x/sys/unix"

const auditArch, sysPoll = unix.AUDIT_ARCH_X86_64, unix.SYS_POLL
