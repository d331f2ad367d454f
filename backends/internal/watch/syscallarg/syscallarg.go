// Package syscallarg interprets the arguments of the system calls that are monitored, in the same way for every backend.
package syscallarg

import (
	"encoding/binary"
	"net/netip"
	"path"
	"regexp"

	"golang.org/x/sys/unix"
)

// Modifies reports whether an open with these flags can create or change a file.
// O_CREAT and O_TRUNC do so without write access.
func Modifies(flags uint64) bool {
	return flags&unix.O_PATH == 0 && flags&(unix.O_ACCMODE|unix.O_CREAT|unix.O_TRUNC) != 0
}

// Absolute returns the path that a name means in a directory, going by its text alone.
func Absolute(dir, name string) string {
	if path.IsAbs(name) {
		dir = "/"
	}
	return path.Join(dir, name)
}

// procLink matches the root or cwd link of a process or thread, at the start of a clean path.
var procLink = regexp.MustCompile(`^/proc/(self|thread-self|\d+)(?:/task/\d+)?/(root|cwd)(/|$)`)

// maxLinks is the kernel's limit on the links in one path.
const maxLinks = 40

// ThroughProc returns where a clean path leads that starts with a process's root link in /proc, or
// with the caller's own cwd link. Any other path is returned as it is.
func ThroughProc(file, cwd string) string {
	for range maxLinks {
		match := procLink.FindStringSubmatch(file)
		if match == nil {
			break
		}
		process, link, rest := match[1], match[2], file[len(match[0]):]
		switch {
		case link == "root":
			file = "/" + rest
		case (process == "self" || process == "thread-self") && cwd != "":
			file = path.Join(cwd, rest)
		default:
			return file
		}
	}
	return file
}

// ParseAddress reads a struct sockaddr. The result is not valid unless that is for IPv4 or IPv6.
func ParseAddress(raw []byte) netip.AddrPort {
	var address netip.Addr
	switch {
	case len(raw) >= 8 && binary.NativeEndian.Uint16(raw) == unix.AF_INET:
		address = netip.AddrFrom4([4]byte(raw[4:]))
	case len(raw) >= 24 && binary.NativeEndian.Uint16(raw) == unix.AF_INET6:
		address = netip.AddrFrom16([16]byte(raw[8:])).Unmap()
	default:
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(address, binary.BigEndian.Uint16(raw[2:]))
}
