//go:build !amd64

package tap

// Newer architectures have neither call.
const sysOpen, sysCreat = -2, -3
