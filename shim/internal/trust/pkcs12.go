package trust

import (
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"slices"

	"software.sslmate.com/src/go-pkcs12"
)

// maxIterations bounds the key derivations for one container. keytool uses 10,000 for each, and used up to 100,000.
const maxIterations = 400_000

var (
	errIterations = fmt.Errorf("deriving its keys takes more than %d iterations", maxIterations)

	oidData          = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 7, 1}
	oidPBES2         = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 5, 13}
	oidPBMAC1        = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 5, 14}
	oidTrustedByJava = asn1.ObjectIdentifier{2, 16, 840, 1, 113894, 746875, 1, 1}
)

// These types are the parts of RFC 7292 that can be read without a password.
type (
	pfx struct {
		Version  int
		AuthSafe contentInfo
		MAC      asn1.RawValue `asn1:"optional"`
	}
	contentInfo struct {
		Type    asn1.ObjectIdentifier
		Content asn1.RawValue `asn1:"tag:0,explicit"`
	}
	macData struct {
		Digest     struct{ Algorithm pkix.AlgorithmIdentifier }
		Salt       []byte
		Iterations int `asn1:"optional,default:1"`
	}
	encryptedData struct {
		Version int
		Info    struct {
			Type      asn1.ObjectIdentifier
			Algorithm pkix.AlgorithmIdentifier
		}
	}
	safeBag struct {
		Type       asn1.ObjectIdentifier
		Value      asn1.RawValue  `asn1:"tag:0,explicit"`
		Attributes []bagAttribute `asn1:"set,optional"`
	}
	bagAttribute struct{ Type asn1.ObjectIdentifier }
	certBag      struct {
		Type asn1.ObjectIdentifier
		DER  []byte `asn1:"tag:0,explicit"`
	}
)

// parsePKCS12 returns the trusted certificates in a PKCS #12 file, in DER.
//
// Only an encrypted file goes to go-pkcs12, which derives keys for as long as a file says, and gives up on the whole
// file if crypto/x509 rejects one root.
func (p *keyStoreParser) parsePKCS12(data []byte, password string) ([][]byte, error) {
	var file pfx
	if _, err := asn1.Unmarshal(data, &file); err != nil {
		return nil, errors.New("it is neither JKS nor PKCS #12")
	}
	var safes []contentInfo
	if err := unmarshalData(file.AuthSafe, &safes); err != nil {
		return nil, err
	}
	isEncrypted := func(safe contentInfo) bool { return !safe.Type.Equal(oidData) }
	if !slices.ContainsFunc(safes, isEncrypted) {
		return trustedInSafes(safes), nil
	}

	if len(safes) > 1 {
		return nil, errors.New("it is encrypted, and has more than certificates")
	}
	if err := p.chargeKeys(file.MAC, safes[0]); err != nil {
		return nil, err
	}
	certs, err := pkcs12.DecodeTrustStore(data, password)
	var encoded [][]byte
	for _, cert := range certs {
		encoded = append(encoded, cert.Raw)
	}
	return encoded, err
}

// unmarshalData decodes content of the type data, which is DER in an OCTET STRING.
func unmarshalData[T []contentInfo | []safeBag](info contentInfo, value *T) error {
	var der []byte
	if _, err := asn1.Unmarshal(info.Content.Bytes, &der); err != nil {
		return err
	}
	_, err := asn1.Unmarshal(der, value)
	return err
}

func trustedInSafes(safes []contentInfo) (encoded [][]byte) {
	marksTrust := func(attribute bagAttribute) bool { return attribute.Type.Equal(oidTrustedByJava) }
	for _, safe := range safes {
		var bags []safeBag
		if unmarshalData(safe, &bags) != nil {
			continue
		}
		for _, bag := range bags {
			var cert certBag
			_, err := asn1.Unmarshal(bag.Value.Bytes, &cert)
			if err == nil && slices.ContainsFunc(bag.Attributes, marksTrust) {
				encoded = append(encoded, cert.DER)
			}
		}
	}
	return encoded
}

// chargeKeys counts the iterations for the keys of a file's MAC, if it has one, and of its encrypted safe.
func (p *keyStoreParser) chargeKeys(encodedMAC asn1.RawValue, safe contentInfo) error {
	if len(encodedMAC.FullBytes) > 0 {
		var mac macData
		if _, err := asn1.Unmarshal(encodedMAC.FullBytes, &mac); err != nil {
			return err
		}
		iterations := mac.Iterations
		if mac.Digest.Algorithm.Algorithm.Equal(oidPBMAC1) {
			iterations = iterationsOf(mac.Digest.Algorithm)
		}
		if err := p.charge(iterations); err != nil {
			return err
		}
	}

	var encrypted encryptedData
	if _, err := asn1.Unmarshal(safe.Content.Bytes, &encrypted); err != nil {
		return err
	}
	return p.charge(iterationsOf(encrypted.Info.Algorithm))
}

func (p *keyStoreParser) charge(iterations int) error {
	if iterations < 1 {
		return errors.New("its count of iterations cannot be read")
	}
	if iterations > maxIterations-p.iterations {
		return errIterations
	}
	p.iterations += iterations
	return nil
}

// iterationsOf returns the count of iterations in a password-based algorithm, or 0 if it has none.
func iterationsOf(algorithm pkix.AlgorithmIdentifier) int {
	// These two name a key derivation function, which has the parameters. See RFC 8018, appendix A.
	if algorithm.Algorithm.Equal(oidPBES2) || algorithm.Algorithm.Equal(oidPBMAC1) {
		var scheme struct{ KDF pkix.AlgorithmIdentifier }
		if _, err := asn1.Unmarshal(algorithm.Parameters.FullBytes, &scheme); err != nil {
			return 0
		}
		algorithm = scheme.KDF
	}
	var parameters struct {
		Salt       []byte
		Iterations int
	}
	if _, err := asn1.Unmarshal(algorithm.Parameters.FullBytes, &parameters); err != nil {
		return 0
	}
	return parameters.Iterations
}
