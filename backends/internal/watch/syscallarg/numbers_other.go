//go:build !amd64

package syscallarg

// This architecture lacks these system calls, so they get numbers that match no real call.
const (
	SysOpen = 1<<20 + iota
	SysCreat
	SysDup2
)
