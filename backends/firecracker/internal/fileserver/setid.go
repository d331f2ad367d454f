package fileserver

import "golang.org/x/sys/unix"

// A setuid or setgid file, or one with a file capability, gives its privileges to any user of the host who runs it. In a
// tree with noSetID, the guest can make no such file. One that the host put there loses its privileges when the guest
// changes its content, or who may run it. The host's kernel does that itself for chown(2), and for a capability on a write.
//
// Directories keep both bits, which grant nothing there.

const (
	setIDBits       = unix.S_ISUID | unix.S_ISGID
	capabilityXattr = "security.capability"
)

// filePermissions returns the bits of mode that a file other than a directory gets. The setuid and setgid bits are dropped
// without an error, as chmod(2) drops a setgid bit that the caller may not set, so that tar and chmod -R g+s still work.
func (t *tree) filePermissions(mode uint32) uint32 {
	if t.noSetID {
		mode &^= setIDBits
	}
	return mode & permissionBits
}

// clearSetID must precede a change to a file's content. The kernel leaves the bits, because the server has CAP_FSETID.
func (t *tree) clearSetID(fd int) error {
	if !t.noSetID {
		return nil
	}
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return err
	}
	if !isSetID(st.Mode) {
		return nil
	}
	return unix.Chmod(t.procPath(&node{fd: fd}), t.filePermissions(st.Mode))
}

// clearPrivileges must precede a change to a file's permissions.
func (t *tree) clearPrivileges(n *node) error {
	if t.noSetID && t.hasCapability(n) {
		if err := unix.Removexattr(t.procPath(n), capabilityXattr); err != nil {
			return err
		}
	}
	return t.clearSetID(n.fd)
}

// beforeXattrChange treats a change to a file's ACL like one to its mode.
func (t *tree) beforeXattrChange(n *node, name string) error {
	if name != "system.posix_acl_access" {
		return nil
	}
	return t.clearPrivileges(n)
}

func (t *tree) isPrivileged(n *node) bool {
	st, err := stat(n.fd)
	return err == nil && isSetID(uint32(st.Mode)) || t.hasCapability(n)
}

func (t *tree) hasCapability(n *node) bool {
	_, err := unix.Getxattr(t.procPath(n), capabilityXattr, nil)
	return err == nil
}

func isSetID(mode uint32) bool {
	return mode&unix.S_IFMT == unix.S_IFREG && mode&setIDBits != 0
}
