package wire

// The requests that the shim sends on a file server's control socket, one byte each. The server answers each with its
// progress, as a little-endian uint64, and exits when the socket is closed.
const (
	// ControlProgress only asks.
	ControlProgress byte = 'p'
	// ControlRevokeBinds ends the guest's access to the container's bind mounts.
	ControlRevokeBinds byte = 'r'
)
