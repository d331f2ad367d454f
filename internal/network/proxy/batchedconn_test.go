package proxy

import (
	"bytes"
	"crypto/rand"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestABatchedConnSendsASmallWriteByItself(t *testing.T) {
	near, far := connectedPair(t)
	conn := newBatchPool(0).wrap(near, nil, []byte("held "), time.Minute)

	_, err := conn.Write([]byte("ping"))
	require.NoError(t, err)
	_, err = io.CopyN(far, far, 4)
	require.NoError(t, err)
	require.NoError(t, far.Close())

	got, err := io.ReadAll(conn)
	require.NoError(t, err)
	assert.Equal(t, "held ping", string(got))
}

func TestABatchedConnLosesNothingWhenItIsClosedAsTLSDoes(t *testing.T) {
	near, far := connectedPair(t)
	pool := newBatchPool(16 * largeBatch)
	conn := pool.wrap(near, nil, nil, time.Minute)
	sent := make([]byte, 64*largeBatch+1)
	_, _ = rand.Read(sent)

	go func() {
		_, _ = conn.Write(sent)
		_ = conn.SetWriteDeadline(time.Now())
		_ = conn.Close()
	}()
	got, err := io.ReadAll(pool.wrap(far, nil, nil, time.Minute))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(sent, got))
	assert.EqualValues(t, 1, pool.freeLarge.Load())
}
