package gvisor

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	pb "gvisor.dev/gvisor/pkg/sentry/seccheck/points/points_go_proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// FuzzPacket stands for a sandbox whose kernel has been taken over.
func FuzzPacket(f *testing.F) {
	for kind, message := range map[pb.MessageType]proto.Message{
		pb.MessageType_MESSAGE_SENTRY_EXEC:     &pb.ExecveInfo{Execfn: "tool", Argv: []string{"/bin/sh", "tool"}},
		pb.MessageType_MESSAGE_SYSCALL_CONNECT: &pb.Connect{Address: []byte{2, 0, 0, 80, 127, 0, 0, 1}},
		pb.MessageType_MESSAGE_SYSCALL_OPEN:    &pb.Open{Pathname: "file", Flags: 1},
	} {
		payload, err := proto.Marshal(message)
		require.NoError(f, err)
		f.Add(append([]byte{8, 0, byte(kind), 0, 0, 0, 0, 0}, payload...))
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		_, e, _ := decodePacket(packet)
		require.Contains(t, append(backends.AllEvents(), ""), e.Kind)
	})
}
