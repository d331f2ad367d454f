package trust

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"fmt"

	"github.com/pavlo-v-chernykh/keystore-go/v4"
	"software.sslmate.com/src/go-pkcs12"
)

var jksMagic = []byte{0xfe, 0xed, 0xfe, 0xed}

// keyStoreParser parses the Java key stores of one container.
type keyStoreParser struct {
	// iterations is the work that has gone into deriving keys.
	iterations int
}

// parse returns the certificates that Java trusts in a JKS or PKCS #12 file.
func (p *keyStoreParser) parse(data []byte, password string) (certs []certificate, err error) {
	// The libraries were not written for hostile files, and a panic would end the shim.
	defer func() {
		if reason := recover(); reason != nil {
			certs, err = nil, fmt.Errorf("it is malformed: %v", reason)
		}
	}()

	var encoded [][]byte
	if bytes.HasPrefix(data, jksMagic) {
		encoded = parseJKS(data)
	} else {
		encoded, err = p.parsePKCS12(data, password)
	}
	for _, der := range encoded {
		if cert, ok := parseDER(der); ok {
			certs = append(certs, cert)
		}
	}
	if len(certs) == 0 {
		return nil, cmp.Or(err, errNoCertificate)
	}
	return certs, nil
}

func parseJKS(data []byte) (encoded [][]byte) {
	store := keystore.New(keystore.WithCaseExactAliases(), keystore.WithOrderedAliases())
	// The password only verifies the digest at the end, by when Load has every entry. Java reads without one too.
	_ = store.Load(bytes.NewReader(data), nil)

	for _, alias := range store.Aliases() {
		if entry, err := store.GetTrustedCertificateEntry(alias); err == nil {
			encoded = append(encoded, entry.Certificate.Content)
		}
		// Java also trusts the certificate of a private key.
		if chain, _ := store.GetPrivateKeyEntryCertificateChain(alias); len(chain) > 0 {
			encoded = append(encoded, chain[0].Content)
		}
	}
	return encoded
}

// encodeKeyStore returns a PKCS #12 file with no MAC and no encryption, as cacerts is since Java 18. Java 8 and later
// load it whatever password they are given, and as the type JKS too.
func encodeKeyStore(certs []certificate) ([]byte, error) {
	var entries []pkcs12.TrustStoreEntry
	for i, cert := range certs {
		// Java knows nothing of OpenSSL's limits on a root, which may say that it is not trusted at all.
		if cert.aux == "" {
			entry := pkcs12.TrustStoreEntry{Cert: &x509.Certificate{Raw: []byte(cert.der)}}
			entry.FriendlyName = fmt.Sprintf("root-%d", i)
			entries = append(entries, entry)
		}
	}
	return pkcs12.Passwordless.EncodeTrustStoreEntries(entries, "")
}
