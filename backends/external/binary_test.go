package external

import (
	"path/filepath"
	"testing"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
)

func TestParseStartOutputAcceptsEveryFormat(t *testing.T) {
	protobuf, err := proto.Marshal(&bootapi.BootstrapResult{Version: 3, Address: "unix:///s/a", Protocol: "ttrpc"})
	require.NoError(t, err)

	for _, test := range []struct {
		output  string
		version int32
	}{
		{string(protobuf), 3},
		{`{"version":3,"address":"unix:///s/a","protocol":"ttrpc"}`, 3},
		{"unix:///s/a\n", 2},
		{"/s/a", 2},
	} {
		socket, version, err := parseStartOutput([]byte(test.output))
		require.NoError(t, err, test.output)
		require.Equal(t, "/s/a", socket, test.output)
		require.Equal(t, test.version, version, test.output)
	}
}

func TestParseStartOutputRejectsWhatItCannotCall(t *testing.T) {
	for _, output := range []string{
		"",
		`{"version":3,"address":"unix:///s/a","protocol":"grpc"}`,
		`{"version":4,"address":"/s/a","protocol":"ttrpc"}`,
		"vsock://3:1",
	} {
		_, _, err := parseStartOutput([]byte(output))
		require.Error(t, err, output)
	}
}

// FuzzAnswer feeds parseStartOutput arbitrary answers from a shim's start action.
func FuzzAnswer(f *testing.F) {
	f.Add([]byte(`{"version":3,"address":"unix:///s/a","protocol":"ttrpc"}`))
	f.Fuzz(func(t *testing.T, output []byte) {
		socket, _, err := parseStartOutput(output)
		require.Equal(t, err == nil, filepath.IsAbs(socket))
	})
}
