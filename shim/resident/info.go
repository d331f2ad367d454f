package resident

import (
	"encoding/json"
	"fmt"
	"io"

	"github.com/containerd/containerd/api/types"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

const maxOptionsSize = 1 << 20

// runtimeInfo answers -info. containerd passes the runtime options on stdin, and expects them back.
func runtimeInfo(stdin io.Reader) (*types.RuntimeInfo, error) {
	encoded, err := json.Marshal(supportedFeatures())
	if err != nil {
		return nil, err
	}
	info := &types.RuntimeInfo{
		Name:    invocation.RuntimeName,
		Version: &types.RuntimeVersion{Version: invocation.Version()},
		Features: &anypb.Any{
			TypeUrl: fmt.Sprintf("types.containerd.io/opencontainers/runtime-spec/%d/features/Features", specs.VersionMajor),
			Value:   encoded,
		},
	}

	options, err := io.ReadAll(io.LimitReader(stdin, maxOptionsSize))
	if err != nil || len(options) == 0 {
		return info, err
	}
	info.Options = &anypb.Any{}
	return info, proto.Unmarshal(options, info.GetOptions())
}

// supportedFeatures returns the features that both gVisor and runc 1.2.8 have, since the backend is not known until
// there is a container. The kubelet offers recursive read-only mounts and user namespaces only if it finds them here.
func supportedFeatures() features.Features {
	return features.Features{
		OCIVersionMin: "1.0.0",
		OCIVersionMax: specs.Version,
		Hooks:         []string{"prestart", "createRuntime", "createContainer", "poststart", "poststop"},
		MountOptions: []string{
			"bind", "rbind", "ro", "rro", "rw", "nosuid", "suid", "nodev", "dev", "noexec", "exec",
			"noatime", "relatime", "strictatime", "private", "rprivate", "slave", "rslave", "idmap", "ridmap",
		},
		Linux: &features.Linux{
			Namespaces:      []string{"cgroup", "ipc", "mount", "network", "pid", "user", "uts"},
			Cgroup:          &features.Cgroup{V1: new(true), V2: new(true), Systemd: new(true)},
			Seccomp:         &features.Seccomp{Enabled: new(true)},
			MountExtensions: &features.MountExtensions{IDMap: &features.IDMap{Enabled: new(true)}},
		},
	}
}
