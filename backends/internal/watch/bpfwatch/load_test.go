package bpfwatch

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestObjectFileIsUpToDate(t *testing.T) {
	hash := sha256.New()
	for _, name := range []string{"programs.c", "kernel.h", "lsm.h", "report.h", "tracepoints.h"} {
		source, err := os.ReadFile("bpf/" + name)
		require.NoError(t, err)
		hash.Write(source)
	}
	assert.True(t, bytes.Contains(object, fmt.Appendf(nil, "%x", hash.Sum(nil))), "run make generate")
}
