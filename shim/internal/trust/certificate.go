package trust

import (
	"bytes"
	"crypto/sha1" //nolint:gosec // OpenSSL's names are made with it.
	"crypto/x509"
	"encoding/asn1"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"strings"
)

// certificate is a root that a client trusts. It is comparable.
type certificate struct {
	der string
	// aux is OpenSSL's record of what a TRUSTED CERTIFICATE is trusted or rejected for. It is empty for any other.
	aux string
}

// certificateOutline is the outer structure of an X.509 certificate, from RFC 5280, section 4.1.
type certificateOutline struct {
	TBS struct {
		Version   int `asn1:"optional,explicit,tag:0"`
		Serial    asn1.RawValue
		Algorithm algorithm
		Issuer    struct{}
		Validity  struct{ NotBefore, NotAfter asn1.RawValue }
		Subject   struct{}
		PublicKey struct {
			Algorithm algorithm
			Key       asn1.BitString
		}
	}
	Algorithm algorithm
	Signature asn1.BitString
}

type algorithm struct{ ID asn1.ObjectIdentifier }

// cutCertificate returns the certificate at the start of data, and the rest. It checks only the outline, because
// crypto/x509 rejects some roots that other clients take, such as those with a negative serial number.
func cutCertificate(data []byte) (cert certificate, rest []byte, ok bool) {
	rest, err := asn1.Unmarshal(data, new(certificateOutline))
	if err != nil {
		return certificate{}, nil, false
	}
	return certificate{der: string(data[:len(data)-len(rest)])}, rest, true
}

// parseDER returns the certificate that data consists of.
func parseDER(data []byte) (cert certificate, ok bool) {
	cert, rest, ok := cutCertificate(data)
	return cert, ok && len(rest) == 0
}

// parsePEM returns the certificates in a PEM file, and skips all else.
func parsePEM(data []byte) []certificate {
	var certs []certificate
	for {
		var block *pem.Block
		block, data = pem.Decode(data)
		if block == nil {
			return certs
		}
		if cert, ok := parseBlock(block); ok {
			certs = append(certs, cert)
		}
	}
}

func parseBlock(block *pem.Block) (cert certificate, ok bool) {
	switch block.Type {
	case "CERTIFICATE", "X509 CERTIFICATE":
		return parseDER(block.Bytes)
	case "TRUSTED CERTIFICATE":
		cert, aux, ok := cutCertificate(block.Bytes)
		if !ok || len(aux) == 0 {
			return cert, ok
		}
		cert.aux = string(aux)
		rest, err := asn1.Unmarshal(aux, new(struct{}))
		return cert, err == nil && len(rest) == 0
	}
	return certificate{}, false
}

func encodePEM(certs []certificate) []byte {
	const usualSize = 1600
	var file bytes.Buffer
	file.Grow(len(certs) * usualSize)
	for _, cert := range certs {
		block := pem.Block{Type: "CERTIFICATE", Bytes: []byte(cert.der + cert.aux)}
		if cert.aux != "" {
			block.Type = "TRUSTED CERTIFICATE"
		}
		_ = pem.Encode(&file, &block) // A buffer returns no error.
	}
	return file.Bytes()
}

// subjectHash returns what `openssl x509 -subject_hash` prints, for a subject whose attributes are ASCII strings and
// each in an RDN of its own. OpenSSL hashes the RDNs with their text in lower case and its spaces collapsed.
func subjectHash(cert *x509.Certificate) (string, error) {
	type attribute struct {
		Type  asn1.ObjectIdentifier
		Value string `asn1:"utf8"`
	}
	var canonical []byte
	for _, name := range cert.Subject.Names {
		text := strings.Join(strings.Fields(strings.ToLower(fmt.Sprint(name.Value))), " ")
		rdn, err := asn1.MarshalWithParams([]attribute{{name.Type, text}}, "set")
		if err != nil {
			return "", fmt.Errorf("hash the CA's subject: %w", err)
		}
		canonical = append(canonical, rdn...)
	}
	sum := sha1.Sum(canonical) //nolint:gosec // The hash only names a file.
	return fmt.Sprintf("%08x", binary.LittleEndian.Uint32(sum[:])), nil
}
