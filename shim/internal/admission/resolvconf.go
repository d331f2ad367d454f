package admission

import (
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	// maxResolvConfSize is how much of the client's file is read.
	maxResolvConfSize = 64 << 10
	// privateResolvConfSize leaves a workload room to edit its copy.
	privateResolvConfSize = 2 * maxResolvConfSize
)

// ResolvConf is a container's resolv.conf. Some clients finish writing it only just before Start, so it is opened at
// Create and read later. The zero value stands for a container whose resolv.conf is left alone.
type ResolvConf struct {
	// client is the file that the client mounts, or nil.
	client *os.File
	// private is mounted in its place. It is nil if the container cannot need the gateway's DNS server.
	private *os.File
}

// Text returns what the client's file contains now.
func (c ResolvConf) Text() string {
	if c.client == nil {
		return ""
	}
	data := make([]byte, maxResolvConfSize)
	n, _ := c.client.ReadAt(data, 0)
	return string(data[:n])
}

// Fill writes the container's private copy. It must be called before any process runs in the container. nameserver is
// the gateway's address, or the zero value if there is no gateway.
func (c ResolvConf) Fill(nameserver netip.Addr) error {
	if c.private == nil {
		return nil
	}
	text := c.Text()
	if nameserver.IsValid() {
		text = network.PointAtGateway(text, nameserver)
	}
	_, err := c.private.WriteString(text)
	return err
}

// Close closes both files.
func (c ResolvConf) Close() {
	_ = c.client.Close()
	_ = c.private.Close()
}

// openResolvConf opens the client's resolv.conf, and mounts a private copy in its place if the container may have to
// use the gateway's DNS server. That is so under egress rules. It is also so if the backend has its own network stack,
// which cannot reach Docker's DNS server on the namespace's loopback address.
//
// The caller must close the result even if there is an error.
func (r *Result) openResolvConf(containerDir string) (conf ResolvConf, err error) {
	if r.Network.ResolvConf == "" || r.Egress == policy.EgressNone || r.HostNetwork {
		return conf, nil
	}
	filtered := r.Network.Watched != policy.EgressOpen
	ownStack := !r.OnHostKernel()
	if !filtered && !ownStack {
		return conf, nil
	}

	mount, mounted := r.resolvConfMount()
	if mounted {
		conf.client, err = r.sources[mount].OpenFile()
		if err != nil {
			return conf, err
		}
	}
	if !filtered && !r.mayUseDockerDNS(conf) {
		return conf, nil
	}

	if conf.client == nil {
		mount = r.addBindMount(r.Network.ResolvConf)
	}
	if m := &r.Spec.Mounts[mount]; r.Spec.Root.Readonly && !policy.ReadOnly(*m) {
		m.Options = append(slices.Clone(m.Options), "ro")
	}
	pins, err := r.ensurePins(containerDir)
	if err != nil {
		return conf, err
	}
	conf.private, err = pins.AddBoundedFile("resolv.conf", privateResolvConfSize)
	if err != nil {
		return conf, err
	}
	if err := conf.copyPermissions(); err != nil {
		return conf, err
	}
	return conf, r.replaceSource(mount, conf.private.Name())
}

// resolvConfMount returns the index of the topmost bind mount on the container's resolv.conf.
func (r *Result) resolvConfMount() (index int, found bool) {
	for i, m := range slices.Backward(r.Spec.Mounts) {
		if m.Destination == r.Network.ResolvConf && r.sources[i] != nil {
			return i, true
		}
	}
	return 0, false
}

// mayUseDockerDNS reports whether the file names Docker's embedded DNS server now, or may do so by Start.
func (r *Result) mayUseDockerDNS(conf ResolvConf) bool {
	if conf.client != nil && r.request.FromDocker() {
		return true
	}
	return slices.Contains(network.ParseResolvConf(conf.Text()).Servers, network.DockerResolver)
}

// copyPermissions lets whoever could edit the client's file edit the private copy, and lets everyone read it.
func (c ResolvConf) copyPermissions() error {
	stat := unix.Stat_t{Mode: 0o644}
	if c.client != nil {
		if err := unix.Fstat(int(c.client.Fd()), &stat); err != nil {
			return err
		}
	}
	if err := c.private.Chown(int(stat.Uid), int(stat.Gid)); err != nil {
		return err
	}
	return c.private.Chmod(os.FileMode(stat.Mode&0o666 | 0o644))
}
