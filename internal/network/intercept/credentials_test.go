package intercept

import (
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"io"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const bearer = "Authorization: Bearer " + placeholder

func basic(userAndPassword string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(userAndPassword))
}

func TestTheValueGoesOnlyIntoCredentialHeaders(t *testing.T) {
	bodies := make(chan string, 1)
	handler := func(_ http.ResponseWriter, r *http.Request) { bodies <- string(must(io.ReadAll(r.Body))) }
	forEachProtocol(t, withSecret, handler, func(f *fixture) {
		f.send("POST", "/"+placeholder+"?key="+placeholder, placeholder, bearer, "X-Api-Key: "+placeholder,
			"Private-Token: "+basic("git:"+placeholder), "User-Agent: "+placeholder, "Cookie: a="+placeholder)

		got := f.onlyRequest()
		assert.Equal(f, "Bearer "+value, got.Header.Get("Authorization"))
		assert.Equal(f, value, got.Header.Get("X-Api-Key"))
		assert.Equal(f, basic("git:"+value), got.Header.Get("Private-Token"))
		assert.Equal(f, placeholder, got.Header.Get("User-Agent"))
		assert.Equal(f, "a="+placeholder, got.Header.Get("Cookie"))
		assert.Equal(f, "/"+placeholder+"?key="+placeholder, got.RequestURI)
		assert.Equal(f, placeholder, <-bodies)

		record := f.lastRecord(network.Allowed)
		assert.Equal(f, []string{"KEY"}, record.Secrets)
		assert.Equal(f, "/"+placeholder, record.Path)
		assert.Contains(f, record.Detail, "list that in the secret's headers")
	})
}

func TestASecretsOwnHeadersReplaceTheUsualOnes(t *testing.T) {
	f := newFixture(t, policy.Network{Secrets: []policy.Secret{{Env: "KEY", Hosts: hosts, Headers: []string{"x-own"}}}}, nil)
	f.send("GET", "/", "", bearer, "X-Own: "+placeholder)

	got := f.onlyRequest()
	assert.Equal(t, value, got.Header.Get("X-Own"))
	assert.Equal(t, "Bearer "+placeholder, got.Header.Get("Authorization"))
}

func TestAPlaceholderForAnotherHostIsLeftAndRecorded(t *testing.T) {
	rules := policy.Network{Secrets: []policy.Secret{{Env: "KEY", Hosts: []policy.Destination{{Name: host, Port: 8443}}}}}
	handler := func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }
	for where, send := range map[string]func(f *fixture){
		"header": func(f *fixture) { f.send("GET", "/", "", bearer) },
		"basic":  func(f *fixture) { f.send("GET", "/", "", "Authorization: "+basic("u:"+placeholder)) },
		"query":  func(f *fixture) { f.send("GET", "/?q="+placeholder, "") },
		"body":   func(f *fixture) { f.send("POST", "/", "key="+placeholder) },
	} {
		f := newFixture(t, rules, handler)
		send(f)
		assert.NotContains(t, f.onlyRequest().Header.Get("Authorization"), value, where)
		assert.Equal(t, []string{"KEY"}, f.lastRecord(network.Placeholder).Secrets, where)
		assert.Empty(t, f.lastRecord(network.Allowed).Secrets, where)
	}
}

func TestAPlaceholderInADNSQueryIsRecorded(t *testing.T) {
	f := newFixture(t, withSecret, nil)
	f.interceptor.CheckQuery("sk-placeholderplace.holderplacehold.example.net")
	assert.Equal(t, []string{"KEY"}, f.lastRecord(network.Placeholder).Secrets)
}

func TestAFalseHostIsRefusedEvenInAuditMode(t *testing.T) {
	rules := withSecret
	rules.AuditHTTP = true
	forEachProtocol(t, rules, nil, func(f *fixture) {
		for _, authority := range []string{"other.example.com", host + ":8443", "192.0.2.1"} {
			assert.Equal(f, http.StatusForbidden, f.send("GET", "/", "", bearer, "Host: "+authority).status, authority)
		}
		assert.Empty(f, f.takeRequests())

		assert.Equal(f, http.StatusOK, f.send("GET", "/", "", bearer, "Host: EXAMPLE.com.:443").status)
	})
}

func TestAServerWithTheWrongCertificateGetsNoRequest(t *testing.T) {
	rules := policy.Network{Secrets: []policy.Secret{{Env: "KEY", Hosts: []policy.Destination{{Name: "api.test"}, hosts[0]}}}}
	forEachProtocol(t, rules, nil, func(f *fixture) {
		for range 2 {
			got := f.send("GET", "https://api.test/", "", bearer)
			assert.Equal(f, http.StatusBadGateway, got.status)
			assert.Contains(f, got.body, "not api.test")
		}

		f.interceptor.config.SystemRoots = x509.NewCertPool()
		f.keys.Roots = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: f.keys.Authority.Certificate})
		f.interceptor.Update(rules, f.keys)
		assert.Contains(f, f.send("GET", "/", "", bearer).body, "network.ca_file")
		assert.Empty(f, f.takeRequests())
		assert.Empty(f, f.lastRecord(network.Failed).Secrets)

		f.keys.Roots = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: f.server.Certificate().Raw})
		f.interceptor.Update(rules, f.keys)
		assert.Equal(f, http.StatusOK, f.send("GET", "/", "", bearer).status)

		f.keys.Roots = nil
		f.interceptor.Update(rules, f.keys)
		assert.Equal(f, http.StatusBadGateway, f.send("GET", "/", "", bearer).status, "a kept connection loses a CA too")
	})
}

func TestAValueThatComesAfterAStreamHasBegunIsMaskedInIt(t *testing.T) {
	const later, laterPlaceholder = "sk-later-0123456789abcdef", "sk-LATERPLACEHOLDERLATERP"
	events := make(chan string)
	f := newFixture(t, withSecret, func(w http.ResponseWriter, _ *http.Request) {
		flush(w)
		_, _ = io.WriteString(w, <-events)
	})
	stream := f.start("GET", "/", nil, "Authorization: "+basic("user:"+placeholder)) //nolint:bodyclose // The fixture closes it.

	f.keys.Credentials = append(f.keys.Credentials, secret.Credential{Env: "KEY", Placeholder: laterPlaceholder, Value: later})
	require.Zero(t, f.interceptor.Update(withSecret, f.keys))
	events <- later
	expect(t, stream.Body, laterPlaceholder)
}

func TestAFileIsReadAgainAndItsEarlierValueStaysMasked(t *testing.T) {
	rules := policy.Network{Secrets: []policy.Secret{{Env: "KEY", Hosts: hosts, File: "/etc/key"}}}
	f := newFixture(t, rules, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, value+" "+r.Header.Get("Authorization"))
	})
	setFile := func(content string, err error) {
		f.mu.Lock()
		f.fileValue, f.fileErr = content, err
		f.mu.Unlock()
		time.Sleep(maxFileAge + time.Millisecond)
	}
	f.send("GET", "/", "", bearer)
	require.Equal(t, "Bearer "+value, f.onlyRequest().Header.Get("Authorization"))

	setFile("rotated-value", nil)
	assert.Equal(t, placeholder+" Bearer *************", f.send("GET", "/", "", bearer).body)
	assert.Equal(t, "Bearer rotated-value", f.onlyRequest().Header.Get("Authorization"))

	setFile("", errors.New("open /etc/key: no such file"))
	got := f.send("GET", "/", "", bearer)
	assert.Equal(t, http.StatusBadGateway, got.status)
	assert.NotContains(t, got.body, "/etc/key")
	assert.Contains(t, f.lastRecord(network.Failed).Detail, "/etc/key")
	assert.Empty(t, f.takeRequests())
	assert.Equal(t, http.StatusOK, f.send("GET", "/", "").status, "a request without the secret does not need its file")
}

func TestAStreamMasksItsOwnValueAfterManyRotations(t *testing.T) {
	rotated := make(chan struct{})
	rules := policy.Network{Secrets: []policy.Secret{{Env: "KEY", Hosts: hosts, File: "/key"}}}
	f := newFixture(t, rules, func(w http.ResponseWriter, r *http.Request) {
		flush(w)
		<-rotated
		_, _ = io.WriteString(w, r.Header.Get("X-Api-Key")+" has expired")
	})
	stream := f.start("GET", "/", nil, "X-Api-Key: "+placeholder).Body //nolint:bodyclose // The fixture closes it.

	for i := range maxValuesPerPlaceholder {
		f.interceptor.values.remember(f.interceptor.settings().credentials[0], "sk-rotated-"+strconv.Itoa(i))
	}
	close(rotated)
	expect(t, stream, placeholder+" has expired")
}

func TestAValueThatComesBackCountsAsTheLatest(t *testing.T) {
	values := newValueStore(nil)
	for _, next := range []string{value, "sk-second", "sk-third", "sk-fourth", value, "sk-fifth"} {
		values.remember(credential{placeholder: placeholder}, next)
	}
	assert.Equal(t, placeholder, values.masks().MaskString(value))
}
