package inspect

// Opening is what a client sends first.
type Opening struct {
	IsTLS, IsHTTP bool
	// ServerName is the SNI, in lower case with no trailing dot. It is the client's own text, and may be empty.
	ServerName string
	// Data has all that has been read. None of it has been forwarded.
	Data []byte
}

// ReadOpening reads the start of a client's stream, until it knows whether that is TLS, and for which server. Only with
// detectHTTP does it go on to tell HTTP from other protocols, since one of those may wait for an answer first. Its errors are
// those of Upload.
func ReadOpening(pipe Pipe, detectHTTP bool) (Opening, error) {
	u := &upload{in: stream{pipe: pipe, holdTimeout: holdTimeout}}
	start, err := u.in.peek(1)
	if err != nil {
		return Opening{}, err
	}

	found := protocolOther
	switch {
	case start[0] == tlsHandshakeRecord:
		found, err = u.detectTLS()
	case detectHTTP:
		found, err = u.detectHTTP(true)
	}

	var name string
	if err == nil && found == protocolTLS {
		name, err = u.peekServerName()
	}
	return Opening{
		IsTLS:      found == protocolTLS,
		IsHTTP:     found == protocolHTTP,
		ServerName: normalize(name),
		Data:       u.in.data,
	}, err
}

// Refuse returns a refusal, with a reply if the client speaks TLS. claim may be nil.
func (o Opening) Refuse(reason string, claim *Claim) *Refusal {
	refusal := &Refusal{Reason: reason, Claim: claim}
	if o.IsTLS {
		return refusal.withTLSAlert()
	}
	return refusal
}
