package sandbox

import (
	"context"
	"sync"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// This file gives each container and exec placeholders in place of the secrets' values.

// secretState holds a sandbox's placeholders. A sandbox has them even if it has no network, and so no use for them.
type secretState struct {
	// declared does not change once the root container has been admitted.
	declared []policy.Secret

	// mu guards known. It is held from the making of a placeholder until every gateway has it, so that concurrent
	// requests with one value get one placeholder, and none starts too early. It is taken before egressState.changeMu.
	mu    sync.Mutex
	known admission.Secrets
}

// secretsOf returns a profile's secrets. A decision may lack them if it refuses.
func secretsOf(loaded admission.Policy, profile string) []policy.Secret {
	_, settings, _ := loaded.ProfileNetwork(profile) // It fails only for a profile that does not exist.
	return settings.Secrets
}

// askPolicyWithPlaceholders rewrites the request's spec, and then asks the policy. profile is the one that the client's
// spec matches. An error is a refusal, which has been recorded.
func (c *Container) askPolicyWithPlaceholders(
	ctx context.Context, request *createRequest, profile string,
) (*admission.Result, error) {
	s := c.sandbox
	s.secrets.mu.Lock()
	defer s.secrets.mu.Unlock()

	var sub admission.Substitution
	if c.isRoot() {
		s.secrets.known, sub.Violations = admission.NewSecrets(s.secrets.declared)
	} else {
		s.readRotatedFiles()
	}
	if sub.Admitted() {
		sub = s.secrets.known.SubstituteSpec(request.Spec, c.record.Pod == c.id)
	}
	if !sub.Admitted() {
		c.record.Profile = profile
		return nil, c.refuse(ctx, audit.Record{Request: "create"}, append(sub.Violations, request.violations...)...)
	}

	result := c.askPolicy(ctx, request)
	if result.Admitted() && result.Profile != profile {
		result.Profile = profile
		result.Violations = []policy.Violation{policy.Violationf("secret.invalid",
			"a secret's value also occurs in an annotation that chooses profile %s; take it out of there", profile)}
	}
	s.adoptSubstitution(ctx, sub, &result.Verdict)
	return result, nil
}

// admitExecWithPlaceholders rewrites process, and then calls admit. If it returns violations instead, process may still
// have a value.
func (s *Sandbox) admitExecWithPlaceholders(
	ctx context.Context, process *specs.Process, admit func() *admission.ExecResult,
) (*admission.ExecResult, []policy.Violation) {
	if len(s.secrets.declared) == 0 {
		return admit(), nil
	}
	s.secrets.mu.Lock()
	defer s.secrets.mu.Unlock()

	s.readRotatedFiles()
	sub := s.secrets.known.SubstituteExec(process)
	if !sub.Admitted() {
		return nil, sub.Violations
	}
	result := admit()
	s.adoptSubstitution(ctx, sub, &result.Verdict)
	return result, nil
}

// readRotatedFiles is needed because a client can pass a file's new value too. The caller must hold secrets.mu.
func (s *Sandbox) readRotatedFiles() {
	s.secrets.known = s.secrets.known.WithRotated(s.secrets.declared).WithRotated(s.egress.rules().Secrets)
}

// adoptSubstitution keeps the new placeholders of a request that verdict admits, and adds the changes to verdict. It
// makes that a refusal if a gateway does not take them. The caller must hold secrets.mu.
func (s *Sandbox) adoptSubstitution(ctx context.Context, sub admission.Substitution, verdict *policy.Verdict) {
	if !verdict.Admitted() {
		return
	}
	if len(sub.Secrets.Credentials) > len(s.secrets.known.Credentials) {
		if err := s.sendCredentials(ctx, sub.Secrets.Credentials); err != nil {
			verdict.Violations = []policy.Violation{policy.Violationf("secret.invalid",
				"the sandbox cannot take a new value of a secret (%s); start it again", err.Error())}
			return
		}
	}
	s.secrets.known = sub.Secrets
	verdict.Changes = append(verdict.Changes, sub.Changes...)
}
