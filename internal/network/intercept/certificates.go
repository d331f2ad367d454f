package intercept

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
)

const (
	// maxCertificates bounds the names whose certificates are kept, since a wildcard covers any number.
	maxCertificates = 256
	// A certificate is replaced well before it expires.
	certificateLifetime = 30 * 24 * time.Hour
	renewalMargin       = 7 * 24 * time.Hour
	// maxCommonNameLength is from RFC 5280.
	maxCommonNameLength = 64
)

// issuer makes the certificates that the sandbox is shown.
type issuer struct {
	authority    *x509.Certificate
	authorityKey crypto.PrivateKey
	// key is that of every certificate.
	key    *ecdsa.PrivateKey
	issued *lru.Cache[string, *tls.Certificate]
}

func newIssuer(authority secret.Authority) (*issuer, error) {
	certificate, err := x509.ParseCertificate(authority.Certificate)
	if err != nil {
		return nil, err
	}
	authorityKey, err := x509.ParsePKCS8PrivateKey(authority.Key)
	if err != nil {
		return nil, err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	issued, err := lru.New[string, *tls.Certificate](maxCertificates)
	return &issuer{authority: certificate, authorityKey: authorityKey, key: key, issued: issued}, err
}

// certificateFor returns a certificate for one name. With no other name in it, an HTTP/2 client does not send another host's
// requests on the same connection.
func (i *issuer) certificateFor(name string) (*tls.Certificate, error) {
	if known, ok := i.issued.Get(name); ok && time.Until(known.Leaf.NotAfter) > renewalMargin {
		return known, nil
	}

	// crypto/x509 adds a random serial number, and the authority key identifier that Python 3.13 requires.
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: name[:min(len(name), maxCommonNameLength)]},
		DNSNames:              []string{name},
		NotBefore:             time.Now().Add(-secret.ClockSkew),
		NotAfter:              time.Now().Add(certificateLifetime),
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	encoded, err := x509.CreateCertificate(rand.Reader, template, i.authority, i.key.Public(), i.authorityKey)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(encoded)
	if err != nil {
		return nil, err
	}

	certificate := &tls.Certificate{Certificate: [][]byte{encoded}, PrivateKey: i.key, Leaf: leaf}
	i.issued.Add(name, certificate)
	return certificate, nil
}
