package main

import (
	"encoding/binary"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"
)

var userProbes = map[string]probe{
	"user/switch":       func() string { return output(asUser(sh("id -u; id -G"))) },
	"user/su":           func() string { return output(sh("su user -c 'id -un; echo $HOME'")) },
	"user/capabilities": func() string { return output(sh("grep -E '^Cap(Prm|Eff|Bnd)' /proc/self/status")) },
	"user/no-privilege": func() string { return output(asUser(child("chroot"))) },
	"user/setuid": func() string {
		check(unix.Chmod(copyOfSelf(), 0o4755))
		return output(asUser(exec.Command("./copy", "child", "euid")))
	},
	"user/file-capability": func() string {
		// This is a struct vfs_cap_data, of revision 2 and with the effective bit.
		capability := must(binary.Append(nil, binary.LittleEndian, [5]uint32{0x02000001, 1 << unix.CAP_SYS_CHROOT}))
		check(unix.Setxattr(copyOfSelf(), "security.capability", capability, 0))
		return output(asUser(exec.Command("./copy", "child", "chroot")))
	},
	"user/low-port": func() string { return output(asUser(child("listen"))) },
}

func copyOfSelf() string {
	write("copy", read(must(os.Executable())))
	check(unix.Chmod("copy", 0o755))
	return "copy"
}
