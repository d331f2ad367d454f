package sandbox

import (
	"context"
	"fmt"

	"github.com/containerd/log"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/trust"
)

// trustMounter is the part of a Host that gives a container its trust store, which takes a mount.
type trustMounter interface {
	// MountTrustStore is [admission.Result.MountTrustStore].
	MountTrustStore(result *admission.Result, containerDir string, ca []byte) (*trust.Store, error)
}

// MountTrustStore implements trustMounter.
func (LinuxHost) MountTrustStore(result *admission.Result, containerDir string, ca []byte) (*trust.Store, error) {
	return result.MountTrustStore(containerDir, ca)
}

// needsAuthority reports whether an admitted container can meet a certificate that its sandbox's proxy has made.
func (c *Container) needsAuthority(decision *policy.Decision) bool {
	isPause := c.record.Pod == c.id
	hasNetwork := decision.Egress != policy.EgressNone && decision.Module == ""
	return c.sandbox.egress.rules().Keys != nil && hasNetwork && !isPause
}

// trustAuthority makes the container's programs trust its sandbox's CA, if it has one.
func (c *Container) trustAuthority(ctx context.Context, result *admission.Result) error {
	host, canMount := c.manager.config.Host.(trustMounter)
	if !canMount || !c.needsAuthority(result.Decision) {
		return nil
	}
	store, err := host.MountTrustStore(result, c.record.Dir(), c.sandbox.egress.rules().Keys.Authority.Certificate)
	if err != nil {
		return fmt.Errorf("give the container its sandbox's CA: %w", err)
	}
	for _, problem := range store.Problems {
		log.G(ctx).WithError(problem).WithField("id", c.id).Warn("the trust store lacks some of the container's roots")
	}
	c.trustEnv = store.Env
	return nil
}
