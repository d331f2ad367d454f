package policy_test

import (
	"cmp"
	"encoding/json"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func readJSON[T any](t testing.TB, file string) *T {
	data, err := os.ReadFile(path.Join("testdata", file))
	require.NoError(t, err)
	var v T
	require.NoError(t, json.Unmarshal(data, &v))
	return &v
}

// request returns a real client's spec, as the shim would get it.
func request(t testing.TB, name string) *policy.Request {
	spec := readJSON[specs.Spec](t, "specs/"+strings.TrimSuffix(name, ".json")+".json")
	r := &policy.Request{
		Namespace: "default",
		ID:        path.Base(spec.Linux.CgroupsPath),
		Runtime:   "io.containerd.bulkhead.v1",
		Spec:      spec,
	}
	switch {
	case strings.HasPrefix(name, "kubelet"), strings.HasPrefix(name, "crictl"):
		r.Namespace = "k8s.io"
	case strings.HasPrefix(name, "docker"):
		r.Namespace = "moby"
	}
	if spec.Annotations == nil {
		spec.Annotations = map[string]string{}
	}
	return r
}

// withProfile returns a policy whose default profile has the given settings.
func withProfile(t testing.TB, settings string) *policy.Policy {
	p, err := policy.Parse([]byte("version = 1\n[profiles.sandboxed]\n" + settings))
	require.NoError(t, err)
	return p
}

func checksOf(violations []policy.Violation) []string {
	ids := []string{}
	for _, v := range violations {
		ids = append(ids, v.Check)
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// A change turns an ordinary request into the one that a test is about.
type change func(*policy.Request)

func all(changes ...change) change {
	return func(r *policy.Request) {
		for _, c := range changes {
			c(r)
		}
	}
}

func host(r *policy.Request) *policy.Host {
	if r.Host == nil {
		r.Host = &policy.Host{}
	}
	return r.Host
}

func mount(fsType, source, destination string, options ...string) change {
	return func(r *policy.Request) {
		m := specs.Mount{Type: fsType, Source: source, Destination: destination, Options: options}
		r.Spec.Mounts = append(r.Spec.Mounts, m)
	}
}

func bind(source string, options ...string) change { return mount("bind", source, "/mnt", options...) }

func annotate(key, value string) change {
	return func(r *policy.Request) { r.Spec.Annotations[key] = value }
}

func process(edit func(*specs.Process)) change {
	return func(r *policy.Request) { edit(r.Spec.Process) }
}

func linux(edit func(*specs.Linux)) change { return func(r *policy.Request) { edit(r.Spec.Linux) } }
func cwd(dir string) change                { return process(func(p *specs.Process) { p.Cwd = dir }) }
func program(name string) change           { return process(func(p *specs.Process) { p.Args = []string{name} }) }
func env(variable string) change {
	return process(func(p *specs.Process) { p.Env = append(p.Env, variable) })
}
func logTo(uri string) change { return func(r *policy.Request) { r.Logs = []string{uri, uri} } }

// namespace gives the container the namespace at a path, or with "host" none of its own.
func namespace(kind specs.LinuxNamespaceType, at string) change {
	return linux(func(l *specs.Linux) {
		l.Namespaces = slices.DeleteFunc(l.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == kind })
		if at != "host" {
			l.Namespaces = append(l.Namespaces, specs.LinuxNamespace{Type: kind, Path: at})
		}
	})
}

// files puts symlinks, and scripts that start with #!, in the image or in the
// sources of binds. A key is a path in the image, or SOURCE:PATH.
func files(contents map[string]string) change {
	return func(r *policy.Request) {
		lookup := func(mount int, p string) string {
			if mount != policy.RootFS {
				p = r.Spec.Mounts[mount].Source + ":" + p
			}
			return contents[p]
		}
		host(r).Entry = func(mount int, p string) (policy.Entry, error) {
			if target := lookup(mount, p); target != "" && !strings.HasPrefix(target, "#!") {
				return policy.Entry{Mode: fs.ModeSymlink, Target: target}, nil
			}
			return policy.Entry{}, fs.ErrNotExist
		}
		host(r).Interpreter = func(mount int, p string) string { return strings.TrimPrefix(lookup(mount, p), "#!") }
	}
}

// source makes the last mount's source what the host would say it is.
func source(s policy.Source, err error) change {
	return func(r *policy.Request) {
		last := len(r.Spec.Mounts) - 1
		host(r).Source = func(mount int) (policy.Source, error) {
			if mount == last {
				return s, err
			}
			return policy.Source{Location: at(path.Clean(r.SourcePath(mount)))}, nil
		}
	}
}

func at(p string) policy.Location { return policy.Location{Path: p, Inner: p, Origin: p} }

// boundFrom makes the last mount's source a bind mount of another directory of the same disk.
func boundFrom(origin string) change {
	return func(r *policy.Request) {
		l := at(origin)
		l.Path = r.Spec.Mounts[len(r.Spec.Mounts)-1].Source
		source(policy.Source{Location: l, Type: fs.ModeDir}, nil)(r)
	}
}

// onDisk makes the last mount's source the root of a filesystem that was first mounted at origin.
func onDisk(fsType, origin string) change {
	return func(r *policy.Request) {
		p := r.Spec.Mounts[len(r.Spec.Mounts)-1].Source
		l := policy.Location{Path: p, Device: "9:9", Inner: "/", FSType: fsType, Origin: cmp.Or(origin, p)}
		source(policy.Source{Location: l}, nil)(r)
	}
}

func backendIs(status policy.BackendStatus) change {
	return func(r *policy.Request) {
		host(r).Backend = func(policy.Backend) policy.BackendStatus { return status }
	}
}

// moved replaces a path throughout the spec, as another data root would.
func moved(from, to string) change {
	return func(r *policy.Request) {
		text, _ := json.Marshal(r.Spec)
		r.Spec = &specs.Spec{}
		_ = json.Unmarshal([]byte(strings.ReplaceAll(string(text), from, to)), r.Spec)
	}
}

// limitedWith asks for a capability, and for egress public.
func limitedWith(capability string) change {
	return func(r *policy.Request) {
		r.Spec.Process.Capabilities.Bounding = append(r.Spec.Process.Capabilities.Bounding, capability)
		annotate(policy.AnnotationEgress, "public")(r)
	}
}
