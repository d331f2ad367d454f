package front

import (
	"os/exec"
	"strings"
	"testing"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// FuzzBootstrap holds the front's reader to the generated one.
func FuzzBootstrap(f *testing.F) {
	for _, message := range []proto.Message{
		&bootapi.BootstrapParams{InstanceID: "id", Namespace: "ns", LogLevel: bootapi.LogLevel_LOG_LEVEL_DEBUG, ContainerdTtrpcAddress: "/t", SocketDir: new("/s")},
		&bootapi.BootstrapParams{InstanceID: "id", Namespace: "ns", LogLevel: bootapi.LogLevel_LOG_LEVEL_WARN},
		&anypb.Any{TypeUrl: "containerd.runc.v1.Options", Value: []byte{8, 1}},
		&anypb.Any{},
	} {
		data, err := proto.Marshal(message)
		require.NoError(f, err)
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		got, ok := parseBootstrap(data, &invocation.Flags{ID: "id", Namespace: "ns"})
		var want bootapi.BootstrapParams
		if proto.Unmarshal(data, &want) != nil {
			return
		}
		require.Equal(t, want.GetInstanceID() == "id" && want.GetNamespace() == "ns", ok)
		if ok {
			require.Equal(t, bootstrapParams{want.GetContainerdTtrpcAddress(), want.GetSocketDir(), want.GetLogLevel() < 0}, got)
		}
	})
}

func TestRuntimeName(t *testing.T) {
	assert.Equal(t, "io.containerd.bulkhead.v1", runtimeName("/usr/local/bin/containerd-shim-bulkhead-v1"))
	assert.Equal(t, "io.containerd.bulkhead-agent.v1", runtimeName("containerd-shim-bulkhead-agent-v1"))
	assert.Equal(t, "io.containerd.bulkhead.v1", runtimeName("/opt/renamed"))
}

func goList(t *testing.T, args ...string) string {
	out, err := exec.CommandContext(t.Context(), "go", append([]string{"list", "-tags", "no_grpc"}, args...)...).Output()
	require.NoError(t, err)
	return string(out)
}

const module = "github.com/bulkhead-runtime/bulkhead/"

// What the front and the resident link, every container pays for.
func TestTheShimsLinkNothingHeavy(t *testing.T) {
	for program, unwanted := range map[string][]string{
		"cmd/containerd-shim-bulkhead-v1": {"net", "google.golang.org/protobuf/proto", "github.com/sirupsen/logrus", module + "policy"},
		"cmd/bulkhead-resident": {"net/http", "google.golang.org/grpc", "text/template", "github.com/spf13/cobra", "github.com/firecracker-microvm/firecracker-go-sdk",
			"github.com/google/nftables", "github.com/miekg/dns", "github.com/tetratelabs/wazero"},
	} {
		linked := strings.Fields(goList(t, "-deps", module+program))
		for _, pkg := range unwanted {
			assert.NotContains(t, linked, pkg, program)
		}
	}
}

func TestImportsRunOneWay(t *testing.T) {
	for line := range strings.Lines(strings.ReplaceAll(goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"..."), module, "/")) {
		fields := strings.Fields(line)
		from := strings.Split(fields[0]+"/", "/")
		for _, imported := range fields[1:] {
			to := strings.Split(imported+"//", "/")
			own, concreteBackend := to[0] == "", to[1] == "backends" && to[2] != "" && to[2] != "internal" && to[2] != "egress"
			var wrong bool
			switch from[1] {
			case "policy":
				wrong = own && to[1] != "policy" || imported == "os" || imported == "syscall" || imported == "net" || imported == "golang.org/x/sys/unix"
			case "shim":
				wrong = own && concreteBackend
			case "internal":
				wrong = own && (to[1] == "shim" || concreteBackend)
			case "backends":
				wrong = own && (to[1] == "shim" || concreteBackend && to[2] != from[2])
			}
			assert.False(t, wrong, "%s imports %s", fields[0], imported)
		}
	}
}
