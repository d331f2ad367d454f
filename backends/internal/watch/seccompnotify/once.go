package seccompnotify

import "golang.org/x/sys/unix"

// ServeOnce calls handle with the arguments of the first system call that fd is notified of, unless no process has the
// filter by then. It then closes fd, which fails that call and every later one with ENOSYS.
func ServeOnce(fd int, handle func(args [6]uint64)) {
	defer unix.Close(fd)
	for waitForNotification(fd) {
		var call notification
		if err := ioctl(fd, unix.SECCOMP_IOCTL_NOTIF_RECV, &call); err == nil {
			handle(call.args)
			return
		}
	}
}
