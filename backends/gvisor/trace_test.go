package gvisor

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	pb "gvisor.dev/gvisor/pkg/sentry/seccheck/points/points_go_proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// FuzzPacket feeds the decoder what a compromised gVisor kernel could send.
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

	d := newDecoder(&policy.Monitor{Events: backends.AllEvents()})
	f.Fuzz(func(t *testing.T, packet []byte) {
		_, event, _ := d.decode(packet)
		require.Contains(t, append(backends.AllEvents(), ""), event.Kind)
	})
}

func TestTraceConfigHasTheFormatThatRunscReads(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	require.NoError(t, writeTraceConfig(path, "/socket", &policy.Monitor{Events: []string{policy.EventConnect}}))

	config, err := os.ReadFile(path)
	require.NoError(t, err)
	require.JSONEq(t, `{"trace_session": {
		"name": "Default",
		"points": [{"name": "syscall/connect/enter", "context_fields": [
			"container_id", "thread_id", "group_id", "thread_group_start_time", "parent_thread_group_id", "credentials"
		]}],
		"sinks": [{"name": "remote", "config": {"endpoint": "/socket", "retries": 1000000, "backoff_max": "5ms"}}]
	}}`, string(config))
}
