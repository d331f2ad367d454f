//go:build !amd64

package syscallarg

// This architecture lacks these system calls, so they have numbers that none has.
const (
	SysOpen = 1<<20 + iota
	SysCreat
	SysDup2
)
