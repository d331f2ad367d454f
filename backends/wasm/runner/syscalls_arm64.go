package runner

// archSyscalls is empty, since arm64 has ppoll but no poll.
var archSyscalls []int
