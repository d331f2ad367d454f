package intercept

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/scrub"
	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// credentialHeaders are where a value goes unless its secret lists others. A server does not store or show these, as it may a
// User-Agent or a cookie. docs/secrets.md has the same list.
var credentialHeaders = []string{
	"authorization", "x-api-key", "api-key", "apikey", "x-api-token", "x-auth-token", "x-access-token",
	"x-goog-api-key", "ocp-apim-subscription-key", "private-token", "job-token", "deploy-token", "x-vault-token",
	"x-subscription-token", "xi-api-key", "dd-api-key", "dd-application-key", "x-jfrog-art-api", "x-nuget-apikey",
}

// credential is a placeholder, with the secret that it is for.
type credential struct {
	policy.Secret
	placeholder string
	// value is not used if the secret has a file.
	value string
}

func credentialsOf(secrets []policy.Secret, keys *secret.Keys) []credential {
	var credentials []credential
	for _, given := range keys.Credentials {
		index := slices.IndexFunc(secrets, func(entry policy.Secret) bool { return entry.Env == given.Env })
		if index >= 0 && (given.Value != "" || secrets[index].File != "") {
			c := credential{Secret: secrets[index], placeholder: given.Placeholder, value: given.Value}
			credentials = append(credentials, c)
		}
	}
	return credentials
}

func (c credential) isFor(server egress.Target) bool {
	return egress.AnyCovers(c.Hosts, server)
}

func (c credential) goesInto(header string) bool {
	headers := c.Headers
	if headers == nil {
		headers = credentialHeaders
	}
	return slices.Contains(headers, strings.ToLower(header))
}

// isIn reports whether a header's value has the placeholder, as it is or in Basic credentials.
func (c credential) isIn(value string) bool {
	if strings.Contains(value, c.placeholder) {
		return true
	}
	_, userAndPassword := decodeBasic(value)
	return strings.Contains(userAndPassword, c.placeholder)
}

// decodeBasic returns empty strings unless a header's value has Basic credentials.
func decodeBasic(value string) (encoded, decoded string) {
	scheme, encoded, _ := strings.Cut(value, " ")
	if !strings.EqualFold(scheme, "Basic") {
		return "", ""
	}
	encoded = strings.TrimSpace(encoded)
	data, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(encoded, "="))
	if err != nil {
		return "", ""
	}
	return encoded, string(data)
}

// mayGet reports whether this request's server may be sent a credential's value. Without TLS, none may.
func (x *exchange) mayGet(c credential) bool {
	return x.ServerName != "" && c.isFor(x.server)
}

// credentialsIn returns the credentials whose values go into the request.
func (x *exchange) credentialsIn(s *settings) []credential {
	return slices.DeleteFunc(slices.Clone(s.credentials), func(c credential) bool {
		return !x.mayGet(c) || x.headerWith(c, true) == ""
	})
}

// headerWith returns the name of a header that has a placeholder, among those that its value may or may not go into.
func (x *exchange) headerWith(c credential, mayGoInto bool) string {
	for name, values := range x.request.Header {
		if c.goesInto(name) == mayGoInto && slices.ContainsFunc(values, c.isIn) {
			return name
		}
	}
	return ""
}

// unreplacedNote explains a placeholder that reaches its own host in another header, which the server will answer with a 401.
func (x *exchange) unreplacedNote() string {
	for _, c := range x.settings.credentials {
		if !x.mayGet(c) {
			continue
		}
		if name := x.headerWith(c, false); name != "" {
			return fmt.Sprintf("the placeholder of %s was left in the header %s; if the server expects the value there, "+
				"list that in the secret's headers", c.Env, truncate(name))
		}
	}
	return ""
}

// substitute returns the request's headers with the values in place of the placeholders. It sets x.masks, which has every
// value that the server could echo, if it is one of a secret's hosts.
func (x *exchange) substitute(ctx context.Context) (http.Header, error) {
	if !x.settings.hasSecretFor(x.server) {
		return x.request.Header, nil
	}

	header := x.request.Header.Clone()
	var sent []scrub.Text
	for _, c := range x.settings.credentials {
		if !x.mayGet(c) {
			continue
		}
		// A file is read even if the request does not use it, since the server may echo what another sandbox has sent.
		value, err := x.values.valueOf(ctx, c)
		if !slices.ContainsFunc(x.credentials, func(used credential) bool { return used.placeholder == c.placeholder }) {
			continue
		}
		if err != nil {
			return nil, err
		}
		c.substitute(header, value)
		sent = append(sent, scrub.Text{Value: value, Mask: c.placeholder})
	}

	x.masks = x.values.masksWith(sent, basicTexts(x.request.Header, header))
	return header, nil
}

func (c credential) substitute(header http.Header, value string) {
	for name, texts := range header {
		if !c.goesInto(name) {
			continue
		}
		for i, text := range texts {
			_, decoded := decodeBasic(text)
			if strings.Contains(decoded, c.placeholder) {
				decoded = strings.ReplaceAll(decoded, c.placeholder, value)
				texts[i] = "Basic " + base64.StdEncoding.EncodeToString([]byte(decoded))
			} else {
				texts[i] = strings.ReplaceAll(text, c.placeholder, value)
			}
		}
	}
}

// basicTexts returns the Basic credentials that have been changed, each masked by what the workload sent.
func basicTexts(original, substituted http.Header) []scrub.Text {
	var texts []scrub.Text
	for name, values := range substituted {
		for i, value := range values {
			if sent, _ := decodeBasic(value); sent != "" && value != original[name][i] {
				mask, _ := decodeBasic(original[name][i])
				texts = append(texts, scrub.Text{Value: sent, Mask: mask})
			}
		}
	}
	return texts
}
