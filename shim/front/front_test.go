package front

import (
	"testing"
	"time"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// FuzzBootstrap checks that parseBootstrap agrees with the generated protobuf code.
func FuzzBootstrap(f *testing.F) {
	for _, message := range []proto.Message{
		&bootapi.BootstrapParams{
			InstanceID:             "id",
			Namespace:              "ns",
			LogLevel:               bootapi.LogLevel_LOG_LEVEL_DEBUG,
			ContainerdTtrpcAddress: "/t",
			SocketDir:              new("/s"),
		},
		&bootapi.BootstrapParams{InstanceID: "id", Namespace: "ns", LogLevel: bootapi.LogLevel_LOG_LEVEL_WARN},
		// containerd before 2.3 sends these.
		&anypb.Any{TypeUrl: "containerd.runc.v1.Options", Value: []byte{8, 1}},
		&anypb.Any{},
	} {
		data, err := proto.Marshal(message)
		require.NoError(f, err)
		f.Add(data)
	}

	f.Fuzz(func(t *testing.T, data []byte) {
		got, ok := parseBootstrap(data, &invocation.Flags{ID: "id", Namespace: "ns"})

		var message bootapi.BootstrapParams
		if err := proto.Unmarshal(data, &message); err != nil {
			return
		}
		require.Equal(t, message.GetInstanceID() == "id" && message.GetNamespace() == "ns", ok)
		if ok {
			want := bootstrapParams{
				ttrpcAddress: message.GetContainerdTtrpcAddress(),
				socketDir:    message.GetSocketDir(),
				debug:        message.GetLogLevel() < 0,
			}
			require.Equal(t, want, got)
		}
	})
}

func TestGeneratedCodeDecodesTheDeleteResponse(t *testing.T) {
	exitedAt := time.Unix(1_800_000_000, 0).UTC()

	var response taskapi.DeleteResponse
	require.NoError(t, proto.Unmarshal(encodeDeleteResponse(exitedAt), &response))
	assert.EqualValues(t, 137, response.GetExitStatus())
	assert.Equal(t, exitedAt, response.GetExitedAt().AsTime())
}

func TestRuntimeName(t *testing.T) {
	assert.Equal(t, "io.containerd.bulkhead.v1", runtimeName("/usr/local/bin/containerd-shim-bulkhead-v1"))
	assert.Equal(t, "io.containerd.bulkhead-agent.v1", runtimeName("containerd-shim-bulkhead-agent-v1"))
	assert.Equal(t, "io.containerd.bulkhead.v1", runtimeName("/opt/renamed"))
}
