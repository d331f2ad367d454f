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

// info answers -info. The backend is not known until there is a container, so
// these are the features that runc from 1.2.8 on and gVisor both have. The
// kubelet offers recursive read-only mounts and user namespaces only if it finds them here.
func info(stdin io.Reader) (*types.RuntimeInfo, error) {
	supported, err := json.Marshal(features.Features{
		OCIVersionMin: "1.0.0",
		OCIVersionMax: specs.Version,
		Hooks:         []string{"prestart", "createRuntime", "createContainer", "poststart", "poststop"},
		MountOptions: []string{
			"bind", "rbind", "ro", "rro", "rw", "nosuid", "suid", "nodev", "dev", "noexec", "exec", "noatime", "relatime", "strictatime",
			"private", "rprivate", "slave", "rslave", "idmap", "ridmap",
		},
		Linux: &features.Linux{
			Namespaces:      []string{"cgroup", "ipc", "mount", "network", "pid", "user", "uts"},
			Cgroup:          &features.Cgroup{V1: new(true), V2: new(true), Systemd: new(true)},
			Seccomp:         &features.Seccomp{Enabled: new(true)},
			MountExtensions: &features.MountExtensions{IDMap: &features.IDMap{Enabled: new(true)}},
		},
	})
	if err != nil {
		return nil, err
	}
	response := &types.RuntimeInfo{
		Name:     invocation.RuntimeName,
		Version:  &types.RuntimeVersion{Version: invocation.Version()},
		Features: &anypb.Any{TypeUrl: fmt.Sprintf("types.containerd.io/opencontainers/runtime-spec/%d/features/Features", specs.VersionMajor), Value: supported},
	}
	const maxOptions = 1 << 20
	options, err := io.ReadAll(io.LimitReader(stdin, maxOptions))
	if err != nil || len(options) == 0 {
		return response, err
	}
	response.Options = &anypb.Any{}
	return response, proto.Unmarshal(options, response.GetOptions())
}
