package gateway

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/bulkhead-runtime/bulkhead/internal/helper"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/network/proxy"
	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	// The proxy asks for each secret at most ten times a second. These limits hold even if a workload has taken it over.
	secretReadsPerSecond = 200
	maxSecretRequestSize = 4 << 10

	// A file that is being written in place is empty for a moment, so a failed read is tried again.
	secretReadAttempts = 3
	secretRetryDelay   = 25 * time.Millisecond
)

// serveSecrets answers the proxy's calls for the values of secrets, and returns the proxy's end of their socket. A file is read
// when it is needed, so a rotation takes effect with no command and no polling.
func (g *gateway) serveSecrets() (*os.File, error) {
	gatewayEnd, proxyEnd, err := helper.SocketPair()
	if err != nil {
		return nil, err
	}

	limiter := rate.NewLimiter(secretReadsPerSecond, secretReadsPerSecond)
	requests := &io.LimitedReader{R: gatewayEnd, N: maxSecretRequestSize}
	socket := struct {
		io.Reader
		io.Writer
	}{requests, gatewayEnd}
	go func() {
		defer gatewayEnd.Close()
		_ = ipc.Serve(socket, func(request proxy.SecretRequest) (string, error) {
			requests.N = maxSecretRequestSize
			_ = limiter.Wait(context.Background()) // It fails only when its context ends.
			return g.readSecret(request.Name)
		})
	}()
	return proxyEnd, nil
}

func (g *gateway) readSecret(name string) (string, error) {
	secrets := *g.secrets.Load()
	index := slices.IndexFunc(secrets, func(entry policy.Secret) bool { return entry.Env == name && entry.File != "" })
	if index < 0 {
		return "", errors.New("the rules no longer have it")
	}

	value, err := secret.ReadFile(secrets[index].File)
	for attempt := 1; err != nil && attempt < secretReadAttempts; attempt++ {
		time.Sleep(secretRetryDelay)
		value, err = secret.ReadFile(secrets[index].File)
	}
	return value, err
}
