package sandboxtest

import "github.com/opencontainers/runtime-spec/specs-go"

// Process returns a process that every profile admits.
func Process() *specs.Process {
	return &specs.Process{Args: []string{"/bin/app"}, Cwd: "/", Capabilities: &specs.LinuxCapabilities{}}
}

func newSpec(id string) *specs.Spec {
	return &specs.Spec{
		Version:     specs.Version,
		Root:        &specs.Root{Path: "rootfs"},
		Process:     Process(),
		Annotations: map[string]string{},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs"},
		},
		Linux: &specs.Linux{
			CgroupsPath: "/bulkhead-unit-test/" + id,
			Namespaces: []specs.LinuxNamespace{
				{Type: specs.PIDNamespace},
				{Type: specs.MountNamespace},
				{Type: specs.NetworkNamespace},
				{Type: specs.IPCNamespace},
				{Type: specs.UTSNamespace},
			},
		},
	}
}

// Pause makes a spec that of a pod's pause container, whose ID must be pod.
func Pause(pod string) func(*specs.Spec) {
	return func(spec *specs.Spec) {
		spec.Annotations["io.kubernetes.cri.sandbox-id"] = pod
		spec.Annotations["io.kubernetes.cri.container-type"] = "sandbox"
	}
}

// MemberOf makes a spec that of a later container in a pod.
func MemberOf(pod string) func(*specs.Spec) {
	return func(spec *specs.Spec) {
		spec.Annotations["io.kubernetes.cri.sandbox-id"] = pod
		spec.Annotations["io.kubernetes.cri.container-type"] = "container"
		spec.Annotations["io.kubernetes.cri.container-name"] = "main"
	}
}

// WithSysAdmin asks for a capability that no profile grants by default.
func WithSysAdmin(spec *specs.Spec) {
	spec.Process.Capabilities.Bounding = []string{"CAP_SYS_ADMIN"}
}
