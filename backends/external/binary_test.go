package external

import (
	"path/filepath"
	"testing"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
)

func TestEveryFormOfAnswer(t *testing.T) {
	current, err := proto.Marshal(&bootapi.BootstrapResult{Version: 3, Address: "unix:///s/a", Protocol: "ttrpc"})
	require.NoError(t, err)
	for answer, want := range map[string]int32{
		string(current): 3, `{"version":3,"address":"unix:///s/a","protocol":"ttrpc"}`: 3, "unix:///s/a\n": 2, "/s/a": 2,
		"": 0, `{"version":3,"address":"unix:///s/a","protocol":"grpc"}`: 0, `{"version":4,"address":"/s/a","protocol":"ttrpc"}`: 0, "vsock://3:1": 0,
	} {
		socket, version, err := parseAnswer([]byte(answer))
		require.Equal(t, want, version, answer)
		require.Equal(t, want == 0, err != nil, answer)
		require.Equal(t, want != 0, socket == "/s/a", answer)
	}
}

func FuzzAnswer(f *testing.F) {
	f.Add([]byte(`{"version":3,"address":"unix:///s/a","protocol":"ttrpc"}`))
	f.Fuzz(func(t *testing.T, answer []byte) {
		socket, _, err := parseAnswer(answer)
		require.Equal(t, err == nil, filepath.IsAbs(socket))
	})
}
