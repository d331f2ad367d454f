package cli

import (
	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
)

// substituteSecrets puts placeholders into the request's spec, as the shim does before it asks the policy, so that check
// neither prints a value nor admits one that the shim would refuse.
func (o *checkOptions) substituteSecrets(loaded admission.Policy, profile string, request *policy.Request) policy.Verdict {
	declared := loaded.Secrets(profile)
	if len(declared) == 0 {
		return policy.Verdict{}
	}

	secrets, violations := o.newSecrets(declared)
	if len(violations) > 0 {
		return policy.Verdict{Violations: violations}
	}
	isPause := request.PodID() != "" && request.Spec.Annotations["io.kubernetes.cri.container-type"] != "container"
	return secrets.SubstituteSpec(request.Spec, isPause).Verdict
}

// newSecrets reads the secrets' files, or with --offline assumes that each has a value.
func (o *checkOptions) newSecrets(declared []policy.Secret) (admission.Secrets, []policy.Violation) {
	if !o.offline {
		return admission.NewSecrets(declared)
	}
	secrets := admission.Secrets{Declared: declared}
	for _, entry := range declared {
		if entry.File != "" {
			credential := secret.Credential{Env: entry.Env, Placeholder: secret.NewPlaceholder("")}
			secrets.Credentials = append(secrets.Credentials, credential)
		}
	}
	return secrets, nil
}

// checkCAFile refuses an admitted container whose network.ca_file the shim could not use.
func checkCAFile(decision *policy.Decision) {
	if !decision.Admitted() || !decision.Network.Intercepts() {
		return
	}
	if _, err := admission.ReadRoots(decision.Network.CAFile); err != nil {
		decision.Violations = []policy.Violation{policy.Violationf("secret.invalid", "%s", err.Error())}
	}
}
