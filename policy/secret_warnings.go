package policy

import (
	"path"
	"slices"
	"strings"
)

// secretWarnings reports secrets that cannot be used, or that more workloads or servers can get than is likely meant.
// choice is as [Policy.authorsChoices] returns it for the profile.
func (p *profile) secretWarnings(warn warnFunc, choice string) {
	if len(p.Secrets) == 0 {
		return
	}
	reach := p.newReach()
	for i, secret := range p.Secrets {
		line := p.secretLines[i]
		if secret.File != "" && choice != "" {
			warn(line, "the secret %s comes from a host file, and a workload's author can choose profile %s %s",
				secret.Env, p.Name, choice)
		}
		reach.warnOfUnreachable(warn, line, "the secret "+secret.Env, secret.Hosts)
		if hosts := entriesWhere(isPlainHTTPPort, secret.Hosts); hosts != "" {
			warn(line, "the secret %s is never sent without TLS, so it is of no use at %s; name the server's HTTPS port",
				secret.Env, hosts)
		}
		if hosts := entriesWhere(coversStrangers, secret.Hosts); hosts != "" {
			warn(line, "the secret %s can be sent to anyone who gets a name under %s; name the servers that need it",
				secret.Env, hosts)
		}
	}
}

// keyFileHolders returns the policy's files of credentials and roots outside /etc, by their paths and the directories above.
func (p *Policy) keyFileHolders() map[string]ProtectedPath {
	holders := map[string]ProtectedPath{}
	for _, file := range p.protected {
		if slices.Contains([]string{proxyCredentials, secretFile, rootsFile}, file.What) && !within(file.Path, "/etc") {
			for dir := file.Path; holders[dir].Path == ""; dir = path.Dir(dir) {
				holders[dir] = file
			}
		}
	}
	return holders
}

func isPlainHTTPPort(host Destination) bool { return host.Port == 80 }

// sharedDomains are well-known domains under which any customer can have a name with a valid certificate.
var sharedDomains = []string{
	"amazonaws.com", "s3.amazonaws.com", "cloudfront.net", "on.aws",
	"azure.com", "openai.azure.com", "azurewebsites.net", "windows.net", "core.windows.net", "blob.core.windows.net",
	"googleapis.com", "appspot.com", "cloudfunctions.net", "run.app", "web.app",
	"github.io", "gitlab.io", "herokuapp.com", "netlify.app", "vercel.app", "fly.dev", "hf.space",
	"pages.dev", "workers.dev", "trycloudflare.com", "ngrok.io", "ngrok.app", "ngrok-free.app",
}

// coversStrangers reports whether a host is a wildcard over names that have many owners.
func coversStrangers(host Destination) bool {
	domain, isWildcard := strings.CutPrefix(host.Name, "*.")
	return isWildcard && (isPublicSuffix(domain) || slices.Contains(sharedDomains, domain))
}

// authorsChoices returns the profiles that the author of a workload in any namespace can decide to get. Each has the end
// of a sentence, which says how and gives the fix.
func (p *Policy) authorsChoices() map[*profile]string {
	choices := map[*profile]string{}
	// avoidable has the rules so far that an author can keep from matching, one for each profile.
	var avoidable []rule
	addFallback := func(fallback *profile) {
		i := slices.IndexFunc(avoidable, func(r rule) bool { return r.profile != fallback })
		if i >= 0 && choices[fallback] == "" {
			choices[fallback] = "by not matching " + avoidable[i].name +
				"; move the secret to a profile whose rule matches namespace or pod_namespace"
		}
	}

	for _, r := range p.rules {
		if !slices.ContainsFunc(r.conditions, condition.isAuthorsChoice) {
			if r.authorChooses() {
				addFallback(r.profile) // It matches every namespace, as the default profile does.
			}
			continue
		}
		if !slices.ContainsFunc(avoidable, func(earlier rule) bool { return earlier.profile == r.profile }) {
			avoidable = append(avoidable, r)
		}
		switch {
		case r.profile == p.defaultProfile || choices[r.profile] != "":
		case r.authorChooses():
			choices[r.profile] = "through " + r.name + "; make that rule match namespace or pod_namespace too"
		case r.matchesEveryPodNamespace():
			choices[r.profile] = "through " + r.name + ", from any Kubernetes namespace; make that rule match pod_namespace too"
		}
	}
	addFallback(p.defaultProfile)
	return choices
}

// matchesEveryPodNamespace reports whether the rule's conditions on namespaces hold for all of a cluster's tenants.
func (r rule) matchesEveryPodNamespace() bool {
	return every(r.conditions, func(c condition) bool {
		return !c.isNamespace() || slices.Contains(c.globs, "*") || (c.field == fieldNamespace && matchAny(c.globs, criNamespace))
	})
}
