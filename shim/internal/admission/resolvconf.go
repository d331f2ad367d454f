package admission

import (
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	// maxResolvConf is as much of the client's file as is read.
	maxResolvConf = 64 << 10
	// standInSize leaves a workload room to edit its copy.
	standInSize = 2 * maxResolvConf
)

// ResolvConf is a container's resolv.conf, which some clients finish only just before Start.
type ResolvConf struct {
	// clients is the file that the client mounts, or nil.
	clients *os.File
	// standIn is mounted in its place. It is nil if the container cannot need a gateway's resolver.
	standIn *os.File
}

// Text returns what the client's file has now.
func (r ResolvConf) Text() string {
	if r.clients == nil {
		return ""
	}
	data := make([]byte, maxResolvConf)
	n, _ := r.clients.ReadAt(data, 0)
	return string(data[:n])
}

// Settle gives the container its resolv.conf, before it first runs.
func (r ResolvConf) Settle(behindGateway bool) error {
	if r.standIn == nil {
		return nil
	}
	text := r.Text()
	if behindGateway {
		text = network.PointAtGateway(text)
	}
	_, err := r.standIn.WriteString(text)
	return err
}

// Close closes the files.
func (r ResolvConf) Close() { _, _ = r.clients.Close(), r.standIn.Close() }

// OpenResolvConf must be called before Prepare. It gives the container a small file of
// its own if its resolver may turn out to be on a loopback address
// that it cannot reach.
func (t *Result) OpenResolvConf(containerDir, namespace string) (conf ResolvConf, err error) {
	d, spec := t.Decision, t.Spec
	limited, ownStack := d.Network.Watched != policy.EgressOpen, d.Backend.Isolation != policy.IsolationContainer
	if d.Network.ResolvConf == "" || d.Egress == policy.EgressNone || d.HostNetwork || !limited && !ownStack {
		return conf, nil
	}
	index := len(spec.Mounts)
	for i, m := range spec.Mounts {
		if m.Destination == d.Network.ResolvConf && t.sources[i] != nil {
			index = i
		}
	}
	if index < len(spec.Mounts) {
		if conf.clients, err = t.sources[index].OpenFile(); err != nil {
			return conf, err
		}
	}
	fromDocker := conf.clients != nil && strings.HasPrefix(namespace, "moby")
	if !limited && !fromDocker && !slices.Contains(network.ParseResolvConf(conf.Text()).Servers, network.DockerResolver) {
		return conf, nil
	}
	if conf.clients == nil {
		index = t.addBind(d.Network.ResolvConf)
	}
	if m := &spec.Mounts[index]; spec.Root.Readonly && !policy.ReadOnly(*m) {
		m.Options = append(slices.Clone(m.Options), "ro")
	}
	pins, err := t.pinsIn(containerDir)
	if err != nil {
		return conf, err
	}
	if conf.standIn, err = pins.AddBoundedFile("resolv.conf", standInSize); err != nil {
		return conf, err
	}
	if err := conf.copyPermissions(); err != nil {
		return conf, err
	}
	return conf, t.setSource(index, conf.standIn.Name())
}

// copyPermissions lets whoever could edit the client's file edit the stand-in, and lets everyone read it.
func (r ResolvConf) copyPermissions() error {
	client := unix.Stat_t{Mode: 0o644}
	if r.clients != nil {
		if err := unix.Fstat(int(r.clients.Fd()), &client); err != nil {
			return err
		}
	}
	if err := r.standIn.Chown(int(client.Uid), int(client.Gid)); err != nil {
		return err
	}
	return r.standIn.Chmod(os.FileMode(client.Mode&0o666 | 0o644))
}
