package gvisor

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	pb "gvisor.dev/gvisor/pkg/sentry/seccheck/points/points_go_proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// FuzzPacket stands for a sandbox whose kernel has been taken over.
func FuzzPacket(f *testing.F) {
	for kind, message := range map[pb.MessageType]proto.Message{
		pb.MessageType_MESSAGE_SENTRY_EXEC:     &pb.ExecveInfo{Execfn: "tool", Argv: []string{"/bin/sh", "tool"}},
		pb.MessageType_MESSAGE_SYSCALL_CONNECT: &pb.Connect{Address: []byte{2, 0, 0, 80, 127, 0, 0, 1}},
		pb.MessageType_MESSAGE_SYSCALL_OPEN:    &pb.Open{Pathname: "file", Flags: 1},
		pb.MessageType_MESSAGE_SYSCALL_RAW:     &pb.Syscall{Sysno: unix.SYS_OPENAT, Arg3: 1, Exit: &pb.Exit{Result: 3}},
		pb.MessageType_MESSAGE_SYSCALL_CLOSE:   &pb.Close{Fd: 3, FdPath: "/etc/file"},
	} {
		payload, err := proto.Marshal(message)
		require.NoError(f, err)
		f.Add(append([]byte{8, 0, byte(kind), 0, 0, 0, 0, 0}, payload...))
	}
	packets := newDecoder(&policy.Monitor{Events: backends.AllEvents()})
	f.Fuzz(func(t *testing.T, packet []byte) {
		_, e, _ := packets.decode(packet)
		require.Contains(t, append(backends.AllEvents(), ""), e.Kind)
	})
}
