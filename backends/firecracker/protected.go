package firecracker

import (
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/anchors"
	"github.com/bulkhead-runtime/bulkhead/internal/mountns"
	"github.com/bulkhead-runtime/bulkhead/internal/opentree"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// protection is what a file server needs so that the host's kernel holds it to mounts.readonly, whatever the guest asks.
type protection struct {
	// anchors go into the server's own mount namespace.
	anchors *opentree.Tree
	// shares holds the protected shares, since a detached tree would receive no later mount. The server's namespace will
	// not do for that: it has the host's other mounts, to which ".." would lead.
	shares *mountns.Namespace
}

// protect prepares for the protected shares, if the container has any, and takes the anchors out of the guest's spec.
func (s *shares) protect(decision *policy.Decision, request *protocol.RunRequest) (err error) {
	index := anchors.Index(decision)
	if index < 0 {
		return nil
	}
	// The anchors come last in the spec, so no other mount's index changes.
	request.Spec.Mounts = slices.Delete(slices.Clone(request.Spec.Mounts), index, index+1)

	tree, err := opentree.Clone(decision.Spec.Mounts[index].Source, true)
	if err != nil {
		return err
	}
	holder, err := mountns.New()
	if err != nil {
		_ = tree.Close()
		return err
	}
	s.protection = &protection{anchors: tree, shares: holder}
	return nil
}

// addProtected is add for a mount that mounts.readonly applies to.
func (s *shares) addProtected(path string, readOnly bool) (protocol.Share, error) {
	share, tree, err := s.clone(path, opentree.Restrictions{ReadOnly: readOnly})
	if err != nil {
		return protocol.Share{}, err
	}
	if err := tree.SetPropagation(unix.MS_SLAVE); err != nil {
		return protocol.Share{}, err
	}
	return share, s.protection.shares.Hold(tree, strconv.Itoa(int(share.Index)))
}

// files returns the descriptors that FileServerConfig.Protected describes. It accepts a nil receiver.
func (p *protection) files() []*os.File {
	if p == nil {
		return nil
	}
	return []*os.File{p.anchors.File(), p.shares.File()}
}
