package trust

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/pavlo-v-chernykh/keystore-go/v4"
	"github.com/stretchr/testify/require"
	"software.sslmate.com/src/go-pkcs12"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

const (
	testDir = "/trust"
	// sandboxCA is the name of the CA that is to be trusted.
	sandboxCA = "bulkhead sandbox CA"
)

// newRoot returns a self-signed certificate, which tests know by its common name.
func newRoot(t testing.TB, name string) *x509.Certificate {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return cert
}

func pemOf(t testing.TB, name string) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: newRoot(t, name).Raw}))
}

func jksOf(t testing.TB, name, password string) string {
	store := keystore.New()
	cert := keystore.Certificate{Type: "X.509", Content: newRoot(t, name).Raw}
	require.NoError(t, store.SetTrustedCertificateEntry(name, keystore.TrustedCertificateEntry{Certificate: cert}))
	var file bytes.Buffer
	require.NoError(t, store.Store(&file, []byte(password)))
	return file.String()
}

func pkcs12Of(t testing.TB, encoder *pkcs12.Encoder, name, password string) string {
	file, err := encoder.EncodeTrustStore([]*x509.Certificate{newRoot(t, name)}, password)
	require.NoError(t, err)
	return string(file)
}

// files maps a path to its content, or to "-> TARGET" for a symlink.
type files map[string]string

func (f files) write(t testing.TB) (dir string) {
	dir = t.TempDir()
	for name, content := range f {
		file := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(file), 0o755))
		if target, isLink := strings.CutPrefix(content, "-> "); isLink {
			require.NoError(t, os.Symlink(target, file))
		} else {
			require.NoError(t, os.WriteFile(file, []byte(content), 0o600))
		}
	}
	return dir
}

// built is a Store, with init's environment after its changes.
type built struct {
	*Store
	t   testing.TB
	env map[string]string
}

// build makes the store of an image, on a host whose only root is named host.
func build(t testing.TB, root string, env ...string) built {
	hostBundles = []string{files{"bundle": pemOf(t, "host")}.write(t) + "/bundle"}
	t.Cleanup(func() { hostBundles = systemBundles })

	source, err := mounts.Open(root, true)
	require.NoError(t, err)
	defer source.Close()
	init := &specs.Process{Args: []string{"sh"}, Cwd: "/work", Env: env}
	store, err := Build(newRoot(t, sandboxCA).Raw, mounts.NewView(source), init, testDir)
	require.NoError(t, err)
	return built{store, t, parseEnv(store.Env.Apply(env))}
}

func (b built) file(path string) []byte {
	name, inStore := strings.CutPrefix(path, testDir+"/")
	require.True(b.t, inStore, "%q is not in the store", path)
	require.Contains(b.t, b.Files, name)
	return b.Files[name]
}

// roots returns the names in the PEM file that a variable names, after that of the CA.
func (b built) roots(variable string) string {
	var certs []*x509.Certificate
	for block, rest := pem.Decode(b.file(b.env[variable])); block != nil; block, rest = pem.Decode(rest) {
		cert, err := x509.ParseCertificate(block.Bytes)
		require.NoError(b.t, err)
		certs = append(certs, cert)
	}
	return b.namesAfterCA(certs)
}

// javaRoots is like roots, for a variable of a JVM's options.
func (b built) javaRoots(variable string) string {
	certs, err := pkcs12.DecodeTrustStore(b.file(lastOption(b.env[variable], trustStoreOption)), "")
	require.NoError(b.t, err)
	return b.namesAfterCA(certs)
}

func (b built) namesAfterCA(certs []*x509.Certificate) string {
	require.NotEmpty(b.t, certs)
	require.Equal(b.t, sandboxCA, certs[0].Subject.CommonName)
	var names []string
	for _, cert := range certs[1:] {
		if !cert.Equal(certs[0]) {
			names = append(names, cert.Subject.CommonName)
		}
	}
	return strings.Join(names, " ")
}
