package admission_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
)

func TestASpecOfTooManyValuesIsNotDecoded(t *testing.T) {
	mounts := `"mounts":[` + strings.Repeat("{},", 2_700_000) + "{}]}"
	for _, start := range []string{"{", "\ufeff{", `{"unknown":1e999,`} {
		_, err := admission.ParseSpec([]byte(start + mounts))
		assert.ErrorIs(t, err, admission.ErrSpecTooLarge, start)
	}

	spec, err := admission.ParseSpec([]byte(`{"process":{"env":[` + strings.Repeat(`"A=b",`, 1<<18-1) + `"A=b"]}}`))
	require.NoError(t, err)
	assert.Len(t, spec.Process.Env, 1<<18)
}
