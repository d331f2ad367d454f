package launcher

// archSyscalls is empty, since arm64 has only the newer form of each system call.
var archSyscalls []int
