package sandbox

import (
	"context"
	"fmt"

	"github.com/containerd/log"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
)

// needsAuthority reports whether an admitted container can meet a certificate that its sandbox's proxy has made.
func (c *Container) needsAuthority(decision *policy.Decision) bool {
	isPause := c.record.Pod == c.id
	hasNetwork := decision.Egress != policy.EgressNone
	return c.sandbox.egress.rules().Keys != nil && hasNetwork && !isPause
}

// trustAuthority makes the container's programs trust its sandbox's CA, if it has one.
func (c *Container) trustAuthority(ctx context.Context, result *admission.Result) error {
	if !c.needsAuthority(result.Decision) {
		return nil
	}
	certificate := c.sandbox.egress.rules().Keys.Authority.Certificate
	store, err := c.manager.config.Host.MountTrustStore(result, c.record.Dir(), certificate)
	if err != nil {
		return fmt.Errorf("give the container its sandbox's CA: %w", err)
	}
	for _, problem := range store.Problems {
		log.G(ctx).WithError(problem).WithField("id", c.id).Warn("the trust store lacks some of the container's roots")
	}
	c.trustEnv = store.Env
	return nil
}
