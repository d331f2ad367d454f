package sandbox

import (
	"fmt"
	"slices"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
)

// This file has the part of `bulkhead policy reload` that concerns secrets, http and network.ca_file.

// reloadInterception adds to the result of clampRules as much of the wanted secrets and HTTP rules as the sandbox can
// take, and returns a sentence for the rest. They can change even in a sandbox whose audit mode has left egress open.
func (s *Sandbox) reloadInterception(
	rules *egress.Rules, running egress.Rules, wanted policy.Network,
) (skipped []string, err error) {
	secrets, skipped := s.clampSecrets(running.Secrets, wanted.Secrets)
	// Only a sandbox that started in audit mode can want it, but an earlier reload may have enforced its rules since.
	mayAudit := running.AuditHTTP || len(running.HTTP) == 0

	switch {
	case running.Enforced == policy.EgressNone:
		return skipped, nil
	case running.Keys == nil:
		return append(skipped, denyUnenforceable(rules, wanted.HTTP, wanted.AuditHTTP && mayAudit)...), nil
	case wanted.AuditHTTP && !mayAudit:
		skipped = append(skipped, "its http rules are enforced, because audit mode cannot be turned on while it runs"+restart)
	}

	if err := checkNewFiles(running.Secrets, secrets); err != nil {
		return nil, err
	}
	if s.isExposed(wanted.CAFile, running.CAFile) {
		skipped = append(skipped, exposed("network.ca_file", wanted.CAFile, "it keeps the roots that it has"))
	} else {
		keys := *running.Keys
		keys.Roots, err = admission.ReadRoots(wanted.CAFile)
		if err != nil {
			return nil, err
		}
		rules.Keys = &keys
		rules.CAFile = wanted.CAFile
	}
	rules.Secrets = secrets
	rules.HTTP = wanted.HTTP
	// Open egress leaves ways round the rules, so they are only watched, and clampRules has said so.
	rules.AuditHTTP = len(wanted.HTTP) > 0 && (rules.Enforced == policy.EgressOpen || (wanted.AuditHTTP && mayAudit))
	return skipped, nil
}

// copyInterception copies the settings that reloadInterception decides.
func copyInterception(to *egress.Rules, from egress.Rules) {
	to.Secrets = from.Secrets
	to.HTTP = from.HTTP
	to.AuditHTTP = from.AuditHTTP
	to.CAFile = from.CAFile
	to.Keys = from.Keys
}

// clampSecrets returns the wanted secrets that fit the placeholders which the sandbox's processes already have, and whose
// files it cannot reach.
func (s *Sandbox) clampSecrets(running, wanted []policy.Secret) (secrets []policy.Secret, skipped []string) {
	const keepsValue = "its old value goes only to the hosts that both policies name"
	for _, entry := range wanted {
		original, isDeclared := findSecret(s.secrets.declared, entry.Env)
		kept, _ := findSecret(running, entry.Env)
		switch {
		case !isDeclared:
			skipped = append(skipped, fmt.Sprintf("secret %s is new, so that variable gets no placeholder, and keeps "+
				"whatever the client puts in it%s", entry.Env, restart))
			continue
		case (original.File == "") != (entry.File == ""):
			skipped = append(skipped, fmt.Sprintf("secret %s cannot switch between a file and the client's value, so %s%s",
				entry.Env, keepsValue, restart))
		case s.isExposed(entry.File, kept.File):
			skipped = append(skipped, exposed("the file of secret "+entry.Env, entry.File, keepsValue))
		default:
			secrets = append(secrets, entry)
			continue
		}

		kept.Hosts = intersect(kept.Hosts, entry.Hosts)
		if len(kept.Hosts) > 0 {
			secrets = append(secrets, kept)
		}
	}
	return secrets, skipped
}

func findSecret(secrets []policy.Secret, env string) (policy.Secret, bool) {
	i := slices.IndexFunc(secrets, func(entry policy.Secret) bool { return entry.Env == env })
	if i < 0 {
		return policy.Secret{}, false
	}
	return secrets[i], true
}

// intersect returns the entries of each list that the other one covers.
func intersect(a, b []policy.Destination) []policy.Destination {
	var common []policy.Destination
	for _, entry := range slices.Concat(a, b) {
		if anyContains(a, entry) && anyContains(b, entry) && !slices.Contains(common, entry) {
			common = append(common, entry)
		}
	}
	return common
}

func anyContains(entries []policy.Destination, inner policy.Destination) bool {
	return slices.ContainsFunc(entries, func(outer policy.Destination) bool { return egress.Contains(outer, inner) })
}

// checkNewFiles reads the files that the running secrets do not name. One that they do name may have been removed to
// withdraw its key, and that must not hold up the reload.
func checkNewFiles(running, secrets []policy.Secret) error {
	for _, entry := range secrets {
		if before, _ := findSecret(running, entry.Env); entry.File == "" || entry.File == before.File {
			continue
		}
		if _, err := admission.ReadSecret(entry); err != nil {
			return err
		}
	}
	return nil
}

// denyUnenforceable handles the http tables of a sandbox that has no CA. The same edit has often allowed their hosts, which
// must not become reachable without the rules.
func denyUnenforceable(rules *egress.Rules, tables []policy.HTTPRule, onlyWatched bool) (skipped []string) {
	const reason = "it started with no secrets and no http rules, so it has no CA and cannot be given http rules"
	if len(tables) == 0 {
		return nil
	}
	if onlyWatched || rules.Enforced == policy.EgressOpen {
		return []string{reason + restart}
	}

	var hosts []string
	for _, table := range tables {
		for _, host := range table.Hosts {
			if !anyContains(rules.Deny, host) {
				rules.Deny = append(slices.Clip(rules.Deny), host)
			}
			if text := control.FormatDestination(host); !slices.Contains(hosts, text) {
				hosts = append(hosts, text)
			}
		}
	}
	return []string{reason + "; their hosts count as entries of network.deny instead: " + listSome(hosts) + restart}
}
