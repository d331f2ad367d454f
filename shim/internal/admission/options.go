package admission

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"strings"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/pelletier/go-toml/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Options are the runtime options that bulkhead honours.
type Options struct {
	ConfigPath    string
	SystemdCgroup bool
	ShimCgroup    string
	// IoUID and IoGID own the container's pipes.
	IoUID, IoGID uint32
}

// ParseOptions reads either kind of options that clients send. It refuses any
// that it would otherwise have to ignore.
func ParseOptions(raw *anypb.Any) (Options, []policy.Violation) {
	switch url := raw.GetTypeUrl(); {
	case url == "":
		return Options{}, nil
	case strings.HasSuffix(url, "runtimeoptions.v1.Options"):
		var generic runtimeoptions.Options
		if err := proto.Unmarshal(raw.GetValue(), &generic); err != nil {
			return Options{}, badOptions(err)
		}
		return genericOptions(&generic)
	case strings.HasSuffix(url, "containerd.runc.v1.Options"):
		var runc runcoptions.Options
		if err := proto.Unmarshal(raw.GetValue(), &runc); err != nil {
			return Options{}, badOptions(err)
		}
		return runcOptions(&runc)
	default:
		return Options{}, badOptions(fmt.Errorf("their type is %s", url))
	}
}

func badOptions(err error) []policy.Violation {
	return []policy.Violation{policy.Violationf("runtime.options", "the runtime options cannot be read (%s); remove them", err.Error())}
}

// genericOptions reads ctr's --runtime-config-path, or a runtime's options table in CRI's configuration.
func genericOptions(generic *runtimeoptions.Options) (Options, []policy.Violation) {
	const maxTable = 16 << 10
	if size := len(generic.GetConfigBody()); size > maxTable {
		return Options{}, badOptions(fmt.Errorf("they have %d bytes and the limit is %d", size, maxTable))
	}
	var table struct {
		ConfigPath, ShimCgroup string
		TypeURL                string `toml:"TypeUrl"`
		SystemdCgroup          bool
	}
	err := toml.NewDecoder(bytes.NewReader(generic.GetConfigBody())).DisallowUnknownFields().Decode(&table)
	opts := Options{ConfigPath: cmp.Or(generic.GetConfigPath(), table.ConfigPath), SystemdCgroup: table.SystemdCgroup, ShimCgroup: table.ShimCgroup}
	unknown, ok := errors.AsType[*toml.StrictMissingError](err)
	if !ok && err != nil {
		return opts, badOptions(err)
	}
	const maxReported = 16
	var violations []policy.Violation
	for i := 0; ok && i < min(len(unknown.Errors), maxReported); i++ {
		violations = append(violations, policy.Violationf("runtime.options",
			"%s is not a runtime option of bulkhead; use ConfigPath (the policy file), SystemdCgroup or ShimCgroup", strings.Join(unknown.Errors[i].Key(), ".")))
	}
	return opts, violations
}

func runcOptions(runc *runcoptions.Options) (Options, []policy.Violation) {
	var violations []policy.Violation
	for _, o := range []struct {
		set          bool
		option, harm string
	}{
		{runc.GetBinaryName() != "", "BinaryName=" + runc.GetBinaryName(), "would run a program that the policy did not choose; name it in backends.runc.path instead"},
		{runc.GetRoot() != "", "Root=" + runc.GetRoot(), "would move the runtime's state out of the protected paths; remove it"},
		{runc.GetNoPivotRoot(), "NoPivotRoot", "would leave the node's mounts within the container's reach; remove it"},
		{runc.GetNoNewKeyring(), "NoNewKeyring", "would share containerd's keyring with the container; remove it"},
	} {
		if o.set {
			violations = append(violations, policy.Violationf("runtime.options", "%s %s", o.option, o.harm))
		}
	}
	if path := cmp.Or(runc.GetCriuImagePath(), runc.GetCriuWorkPath()); path != "" {
		violations = append(violations, RefuseRestore(path))
	}
	return Options{SystemdCgroup: runc.GetSystemdCgroup(), ShimCgroup: runc.GetShimCgroup(), IoUID: runc.GetIoUid(), IoGID: runc.GetIoGid()}, violations
}

// RefuseRestore is the answer to any restore from a checkpoint.
func RefuseRestore(path string) policy.Violation {
	return policy.Violationf("checkpoint", "restoring from %s would bring back mounts and privileges that were never checked; start the container from its image", path)
}
