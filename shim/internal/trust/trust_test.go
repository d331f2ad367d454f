package trust

import (
	"bytes"
	"encoding/pem"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

const debianBundle = "/etc/ssl/certs/ca-certificates.crt"

func TestEachClientKeepsTheRootsThatItHad(t *testing.T) {
	system, corp := pemOf(t, "system"), pemOf(t, "corp")
	for name, tc := range map[string]struct {
		files files
		env   []string
		want  map[string]string
	}{
		"nothing is configured": {want: map[string]string{
			"SSL_CERT_FILE": "system", "CURL_CA_BUNDLE": "system", "GIT_SSL_CAINFO": "system", "PIP_CERT": "system",
			"REQUESTS_CA_BUNDLE": "system", "NODE_EXTRA_CA_CERTS": "", "DENO_CERT": "",
		}},
		"certifi is for Python alone": {
			files: files{"/app/env/lib/python3.13/site-packages/certifi/cacert.pem": corp + system},
			env:   []string{"PATH=/app/env/bin:/bin"},
			want: map[string]string{
				"REQUESTS_CA_BUNDLE": "system corp", "SSL_CERT_FILE": "system corp", "GIT_SSL_CAINFO": "system",
			},
		},
		"a variable replaces the system's roots": {
			env: []string{"SSL_CERT_FILE=/nothing", "SSL_CERT_FILE=/corp.pem", "NODE_EXTRA_CA_CERTS=../corp.pem"},
			want: map[string]string{
				"SSL_CERT_FILE": "corp", "CURL_CA_BUNDLE": "corp", "NODE_EXTRA_CA_CERTS": "corp", "PIP_CERT": "system",
			},
		},
		"requests falls back on curl's variable": {
			env:  []string{"CURL_CA_BUNDLE=/corp.pem"},
			want: map[string]string{"REQUESTS_CA_BUNDLE": "corp", "PIP_CERT": "corp", "SSL_CERT_FILE": "system"},
		},
		"requests' variable hides pip's": {
			env:  []string{"PIP_CERT=/corp.pem"},
			want: map[string]string{"REQUESTS_CA_BUNDLE": "corp system", "PIP_CERT": "corp"},
		},
		"directories": {
			files: files{"/certs/12345678.0": "-> ../corp.pem"},
			env:   []string{"SSL_CERT_DIR=/nothing:/certs", "REQUESTS_CA_BUNDLE=/certs"},
			want:  map[string]string{"CURL_CA_BUNDLE": "corp system", "REQUESTS_CA_BUNDLE": "corp"},
		},
		"configuration files": {
			files: files{
				"/etc/passwd":          "root:x:0:0::/home/me:/bin/sh\n",
				"/home/me/.gitconfig":  "[http \"https://corp\"]\n\tsslcainfo = ~/ca.pem\n",
				"/home/me/ca.pem":      "-> /corp.pem",
				"/home/me/.aws/config": "[default]\r\nca_bundle = /corp.pem\r\n",
				"/etc/pip.conf":        "[global]\nclient-cert = /nothing\ncert: /corp.pem\n",
				"/work/.npmrc":         `cafile="/corp.pem" # ours`,
			},
			want: map[string]string{
				"GIT_SSL_CAINFO": "corp system", "PIP_CERT": "corp system", "REQUESTS_CA_BUNDLE": "corp system",
				"npm_config_cafile": "corp system", "AWS_CA_BUNDLE": "corp system", "CURL_CA_BUNDLE": "system",
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			image := files{debianBundle: system, "/corp.pem": corp}
			maps.Copy(image, tc.files)
			store := build(t, image.write(t), tc.env...)
			for variable, want := range tc.want {
				assert.Equal(t, want, store.roots(variable), variable)
			}
			assert.Empty(t, store.Problems)
		})
	}
}

func TestTheHostsRootsAreOnlyForAnImageWithNone(t *testing.T) {
	for _, path := range append([]string{"/etc/ssl/certs/12345678.0"}, systemBundles...) {
		assert.Equal(t, "own", build(t, files{path: pemOf(t, "own")}.write(t)).roots("SSL_CERT_FILE"), path)
	}
	assert.Equal(t, "host", build(t, files{debianBundle: ""}.write(t)).roots("SSL_CERT_FILE"))
}

func TestAVariableThatCouldBreakItsClientIsNotAdded(t *testing.T) {
	plain := build(t, files{"/etc/wgetrc": "# comment\n\npassive_ftp = on\n"}.write(t))
	assert.NotContains(t, plain.env, "AWS_CA_BUNDLE")
	assert.NotContains(t, plain.env, "npm_config_cafile")
	assert.Equal(t, "ca_certificate = /trust/ca.pem\n", string(plain.file(plain.env["SYSTEM_WGETRC"])))
	assert.Contains(t, string(plain.file(plain.env["APT_CONFIG"])), plain.env["GIT_SSL_CAINFO"])

	configured := build(t, files{"/etc/wgetrc": "tries = 1\n"}.write(t), "APT_CONFIG=/apt.conf")
	assert.NotContains(t, configured.env, "SYSTEM_WGETRC")
	assert.Equal(t, "/apt.conf", configured.env["APT_CONFIG"])
}

func TestOnlyCertificatesAreCopied(t *testing.T) {
	block := func(kind string, content []byte) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: content}))
	}
	good := pemOf(t, "good")
	// This is the DER for "reject for every purpose".
	rejected := block("TRUSTED CERTIFICATE", append(newRoot(t, "rejected").Raw, "\x30\x08\xa0\x06\x06\x04\x55\x1d\x25\x00"...))
	store := build(t, files{debianBundle: "secret\n" + block("PRIVATE KEY", []byte("secret")) +
		block("CERTIFICATE", []byte("secret")) + block("CERTIFICATE", append(newRoot(t, "long").Raw, "secret"...)) +
		good + good + rejected}.write(t))

	assert.Equal(t, string(store.Files[store.HashedName])+good+rejected, string(store.file(store.env["SSL_CERT_FILE"])))
	assert.Equal(t, "good", store.javaRoots(toolOptions))
}

func TestARootThatGoRejectsIsKept(t *testing.T) {
	root := newRoot(t, "negative")
	root.Raw[bytes.Index(root.Raw, root.SerialNumber.Bytes())] = 0x80
	text := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Raw}))
	store := build(t, files{debianBundle: text}.write(t))
	assert.Contains(t, string(store.file(store.env["CURL_CA_BUNDLE"])), text)
}

func TestAFileThatCannotBeReadGivesTheSystemsRoots(t *testing.T) {
	outside := files{"ca.pem": pemOf(t, "outside")}.write(t) + "/ca.pem"
	root := files{
		debianBundle: pemOf(t, "system"), "/absolute": "-> " + outside, "/loop": "-> loop", "/text": "text",
		"/relative": "-> " + strings.Repeat("../", 20) + outside, "/huge": pemOf(t, "huge"),
	}.write(t)
	require.NoError(t, unix.Mkfifo(root+"/fifo", 0o600))
	require.NoError(t, os.Truncate(root+"/huge", maxFileSize+1))

	for _, path := range []string{outside, "/absolute", "/relative", "/loop", "/text", "/fifo", "/huge", "/\x00"} {
		store := build(t, root, "SSL_CERT_FILE="+path)
		assert.Equal(t, "system", store.roots("SSL_CERT_FILE"), path)
		require.Len(t, store.Problems, 1, path)
		assert.ErrorContains(t, store.Problems[0], "SSL_CERT_FILE names")
	}
}

func TestAStoreIsBoundedWhateverTheImageHas(t *testing.T) {
	var many strings.Builder
	for i := 0; many.Len() < 2*maxStoreSize; i++ {
		many.WriteString(pemOf(t, fmt.Sprint(i, strings.Repeat("x", 20_000))))
	}
	image := files{debianBundle: many.String(), "/maze/loop": "-> " + strings.Repeat("../maze/", 400) + "loop"}
	for i := range 100 {
		image[fmt.Sprint("/maze/", i)] = "-> loop"
	}
	store := build(t, image.write(t), "SSL_CERT_DIR="+strings.Repeat("/maze:", 10_000))

	assert.NotEmpty(t, store.roots("SSL_CERT_FILE"))
	assert.Less(t, len(store.file(store.env["SSL_CERT_FILE"])), maxStoreSize*3/2)
	assert.ErrorContains(t, store.Problems[0], "more than 1 MiB of roots")
}

func TestAnExecGetsInitsVariablesUnlessItChoosesOthers(t *testing.T) {
	image := files{"/corp.pem": pemOf(t, "corp"), "/corp.jks": jksOf(t, "corp", "changeit")}
	client := []string{"GIT_SSL_CAINFO=/corp.pem", "JAVA_TOOL_OPTIONS=" + trustStoreOption + "/corp.jks"}
	store := build(t, image.write(t), client...)
	init := store.Env.Apply(client)
	assert.Equal(t, "GIT_SSL_CAINFO=/corp.pem", client[0])
	assert.ElementsMatch(t, init, store.Env.Apply(init))

	bare := parseEnv(store.Env.Apply([]string{"JAVA_TOOL_OPTIONS=-Xmx1g"}))
	assert.Equal(t, store.env["GIT_SSL_CAINFO"], bare["GIT_SSL_CAINFO"])
	assert.Equal(t, "-Xmx1g "+trustStoreOption+"/trust/cacerts", bare[toolOptions])

	own := parseEnv(store.Env.Apply([]string{"SSL_CERT_FILE=/own", "JAVA_TOOL_OPTIONS=" + trustStoreOption + "/own"}))
	assert.Equal(t, "/own", own["SSL_CERT_FILE"])
	assert.NotContains(t, own, "CURL_CA_BUNDLE")
	assert.Equal(t, trustStoreOption+"/own", own[toolOptions])
	assert.Equal(t, store.env["GIT_SSL_CAINFO"], own["GIT_SSL_CAINFO"])

	assert.Equal(t, client, (*Env)(nil).Apply(client))
}

// changedVariables returns every variable that a store can set.
func changedVariables() []string {
	names := append([]string{"APT_CONFIG", "SYSTEM_WGETRC"}, javaVariables...)
	for _, v := range variables {
		names = append(names, v.name)
	}
	return names
}

func TestAVariableThatIsEmptyStaysSo(t *testing.T) {
	root := t.TempDir()
	plain := build(t, root)
	for _, name := range changedVariables() {
		store := build(t, root, name+"=")
		want := maps.Clone(plain.env)
		want[name] = ""
		assert.Equal(t, want, store.env, name)
		assert.NotContains(t, parseEnv(store.Env.Apply(nil)), name, "an exec follows init")
		assert.Equal(t, want, parseEnv(plain.Env.Apply([]string{name + "="})), "an exec can opt out alone")
	}
}

func TestNoSecretCanHaveAVariableThatTheStoreSets(t *testing.T) {
	require.Subset(t, changedVariables(), slices.Collect(maps.Keys(build(t, t.TempDir()).env)))
	for _, name := range changedVariables() {
		_, err := policy.Parse([]byte("version = 1\n[profiles.sandboxed]\nnetwork.egress = 'public'\n" +
			"secrets = [{ env = '" + name + "', hosts = 'a.test' }]"))
		assert.ErrorContains(t, err, "which CAs the workload trusts", name)
	}
}

func TestTheHashedNameIsOpenSSLs(t *testing.T) {
	// `openssl x509 -subject_hash` prints this for the subject CN=bulkhead sandbox CA.
	assert.Equal(t, "524aa7eb.0", build(t, t.TempDir()).HashedName)
}

func FuzzPEM(f *testing.F) {
	f.Add([]byte(pemOf(f, "root")))
	f.Add(newRoot(f, "root").Raw)
	f.Fuzz(func(t *testing.T, data []byte) {
		// The fuzzer would rarely get through base64 by itself.
		wrapped := pem.EncodeToMemory(&pem.Block{Type: "TRUSTED CERTIFICATE", Bytes: data})
		certs := parsePEM(append(wrapped, data...))
		require.Equal(t, certs, parsePEM(encodePEM(certs)))
	})
}

func FuzzSettings(f *testing.F) {
	f.Add("[global]\ncert = '/ca.pem' # ours\n")
	f.Add(`-Xmx1g ` + trustStoreOption + `"/my certs"`)
	f.Fuzz(func(t *testing.T, text string) {
		for _, value := range findValues(text, "cert") {
			require.Contains(t, text, value)
		}
		// With an open quote a JVM does not start at all.
		if !strings.ContainsAny(text, `"'`) {
			require.Equal(t, "/ours", lastOption(text+" "+trustStoreOption+"/ours", trustStoreOption))
		}
		require.NotContains(t, lastOption(strings.ReplaceAll(text, "'", `"`), trustStoreOption), `"`)
	})
}

// BenchmarkBuild takes this machine for the image.
func BenchmarkBuild(b *testing.B) {
	root, err := mounts.Open("/", true)
	require.NoError(b, err)
	defer root.Close()
	ca := newRoot(b, sandboxCA).Raw
	init := &specs.Process{Cwd: "/", Env: []string{"PATH=/usr/local/bin:/usr/bin:/bin"}}

	for b.Loop() {
		_, err := Build(ca, mounts.NewView(root), init, testDir)
		require.NoError(b, err)
	}
}
