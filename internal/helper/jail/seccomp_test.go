package jail

import (
	"encoding/binary"
	"testing"

	"github.com/elastic/go-seccomp-bpf/arch"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

func TestFilterVerdicts(t *testing.T) {
	program, err := assembleFilter([]int{unix.SYS_READ, unix.SYS_NEWFSTATAT}, []Restriction{
		{Syscall: unix.SYS_SOCKET, FirstArgument: Range{Min: unix.AF_INET, Max: unix.AF_INET}},
		{Syscall: unix.SYS_SOCKET, FirstArgument: Range{Min: unix.AF_INET6, Max: unix.AF_INET6}},
		{Syscall: unix.SYS_CONNECT, FirstArgument: Range{Min: 7, Max: 1000}},
	})
	require.NoError(t, err)
	vm, err := bpf.NewVM(program)
	require.NoError(t, err)
	native, err := arch.GetInfo("")
	require.NoError(t, err)

	const (
		allow  = unix.SECCOMP_RET_ALLOW
		enosys = unix.SECCOMP_RET_ERRNO | int(unix.ENOSYS)
		x32Bit = 0x40000000
		thread = unix.CLONE_VM | unix.CLONE_SIGHAND | unix.CLONE_THREAD
	)
	// verdict runs the filter on a struct seccomp_data. The VM loads each 32-bit word as big-endian.
	verdict := func(auditArch, number uint32, arg0 uint64) int {
		data := make([]byte, 64)
		binary.BigEndian.PutUint32(data[0:], number)
		binary.BigEndian.PutUint32(data[4:], auditArch)
		binary.BigEndian.PutUint32(data[16:], uint32(arg0))
		binary.BigEndian.PutUint32(data[20:], uint32(arg0>>32))
		result, err := vm.Run(data)
		require.NoError(t, err)
		return result
	}
	own := uint32(native.ID)

	// Every number is tried, because a filter keeps the system call's number and its arguments in one register.
	for argument := range uint64(1100) {
		isFamily := argument == unix.AF_INET || argument == unix.AF_INET6
		require.Equal(t, isFamily, verdict(own, unix.SYS_SOCKET, argument) == allow, "socket(%d)", argument)
		inRange := 7 <= argument && argument <= 1000
		require.Equal(t, inRange, verdict(own, unix.SYS_CONNECT, argument) == allow, "connect(%d)", argument)
		require.Equal(t, enosys, verdict(own, unix.SYS_CLONE, argument), "clone(%d)", argument)
	}
	require.Equal(t, enosys, verdict(own, unix.SYS_CONNECT, 1<<32+5), "the kernel ignores a descriptor's high bits")

	require.Equal(t, allow, verdict(own, unix.SYS_READ, 0))
	require.Equal(t, allow, verdict(own, unix.SYS_NEWFSTATAT, 0))
	require.Equal(t, allow, verdict(own, unix.SYS_CLONE, thread))

	require.Equal(t, enosys, verdict(own, unix.SYS_SOCKET, 0))
	require.Equal(t, enosys, verdict(own, unix.SYS_CLONE3, thread))
	require.Equal(t, enosys, verdict(own, unix.SYS_CLONE, uint64(unix.SIGCHLD)), "fork")
	require.Equal(t, enosys, verdict(own, unix.SYS_READ|x32Bit, 0))
	require.Equal(t, enosys, verdict(unix.AUDIT_ARCH_I386, unix.SYS_READ, 0))
	for _, namespace := range []uint64{
		unix.CLONE_NEWNS, unix.CLONE_NEWUSER, unix.CLONE_NEWNET, unix.CLONE_NEWPID,
		unix.CLONE_NEWIPC, unix.CLONE_NEWUTS, unix.CLONE_NEWCGROUP,
	} {
		require.Equal(t, enosys, verdict(own, unix.SYS_CLONE, thread|namespace), "%#x", namespace)
	}
}

func TestFilterRefusesAnUnknownSyscall(t *testing.T) {
	_, err := assembleFilter([]int{9999}, nil)
	require.ErrorContains(t, err, "system call 9999 is unknown")
}

func TestARestrictionChecksEachOfItsArguments(t *testing.T) {
	program, err := assembleFilter([]int{unix.SYS_READ}, []Restriction{{
		Syscall:       unix.SYS_SOCKET,
		FirstArgument: Range{Min: unix.AF_INET, Max: unix.AF_INET},
		Others:        []Argument{{Index: 1, Value: unix.SOCK_STREAM, Ignore: unix.SOCK_CLOEXEC}, {Index: 2, Value: 0}},
	}})
	require.NoError(t, err)
	vm, err := bpf.NewVM(program)
	require.NoError(t, err)
	native, err := arch.GetInfo("")
	require.NoError(t, err)

	for args, allowed := range map[[3]uint32]bool{
		{unix.AF_INET, unix.SOCK_STREAM, 0}:                     true,
		{unix.AF_INET, unix.SOCK_STREAM | unix.SOCK_CLOEXEC, 0}: true,
		{unix.AF_INET, unix.SOCK_RAW, 0}:                        false,
		{unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_SCTP}:     false,
		{unix.AF_UNIX, unix.SOCK_STREAM, 0}:                     false,
	} {
		data := make([]byte, 64)
		binary.BigEndian.PutUint32(data[0:], unix.SYS_SOCKET)
		binary.BigEndian.PutUint32(data[4:], uint32(native.ID))
		for i, arg := range args {
			binary.BigEndian.PutUint32(data[16+8*i:], arg)
		}
		verdict, err := vm.Run(data)
		require.NoError(t, err)
		require.Equal(t, allowed, verdict == unix.SECCOMP_RET_ALLOW, args)
	}
}
