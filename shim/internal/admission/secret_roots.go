package admission

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"fmt"
)

// maxRootsSize is several times the size of a distribution's whole bundle.
const maxRootsSize = 1 << 20

// ReadRoots returns the certificates in network.ca_file as PEM, or nil if path is empty. It leaves out whatever else the
// file has, such as a CA's private key, since the result goes to the proxy.
func ReadRoots(path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	data, info, err := readFile(path, maxRootsSize)
	if err != nil {
		return nil, fmt.Errorf("network.ca_file cannot be read (%w); create it, or name another", err)
	}
	// Whoever can add a root can pose as a server that gets a secret.
	if err := CheckWriters("network.ca_file", path, info); err != nil {
		return nil, err
	}
	if len(data) > maxRootsSize {
		return nil, fmt.Errorf("network.ca_file %s is larger than %d MiB; leave out the roots that the host already has",
			path, maxRootsSize>>20)
	}

	roots := certificatesIn(bytes.TrimPrefix(data, []byte("\ufeff")))
	if !x509.NewCertPool().AppendCertsFromPEM(roots) {
		return nil, fmt.Errorf("network.ca_file %s has no certificate in PEM; "+
			"put the CA's certificate in it, and convert one in DER with openssl x509 -inform der", path)
	}
	return roots, nil
}

func certificatesIn(data []byte) []byte {
	var certificates []byte
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certificates = append(certificates, pem.EncodeToMemory(block)...)
		}
	}
	return certificates
}
