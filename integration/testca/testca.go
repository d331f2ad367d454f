// Package testca is a certificate authority for the servers of the tests and the demo.
//
// Its certificates pass OpenSSL's strict checks, which Python turns on from 3.13: the root has a key usage and a subject
// key identifier, and each leaf has an authority key identifier.
package testca

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"time"
)

// lifetime is how long each certificate is valid.
const lifetime = 48 * time.Hour

// CA is a root certificate and its key.
type CA struct {
	root *x509.Certificate
	key  *ecdsa.PrivateKey
}

// New returns a CA whose root has the given common name, and is valid from a day ago to a day from now.
func New(name string) (*CA, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: name},
		NotBefore:             time.Now().Add(-lifetime / 2),
		NotAfter:              time.Now().Add(lifetime / 2),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	root, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	return &CA{root: root, key: key}, nil
}

// PEM returns the root certificate.
func (ca *CA) PEM() string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.root.Raw}))
}

// Issue returns a server's certificate for a DNS name.
func (ca *CA) Issue(name string) (*tls.Certificate, error) {
	return ca.issue(name, ca.root.NotAfter)
}

// IssueExpired is like Issue, but the certificate expired an hour ago.
func (ca *CA) IssueExpired(name string) (*tls.Certificate, error) {
	return ca.issue(name, time.Now().Add(-time.Hour))
}

func (ca *CA) issue(name string, notAfter time.Time) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		DNSNames:    []string{name},
		NotBefore:   ca.root.NotBefore,
		NotAfter:    notAfter,
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.root, key.Public(), ca.key)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, nil
}
