package scrub

import (
	"encoding/base64"
	"encoding/json"
	"html"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	value       = "sk-real/Value+0123456789?abcdefgh>="
	placeholder = "sk-PLACEHOLDERPLACEHOLDERPLACEHOLDE"
)

var testSet = NewSet(Text{Name: "KEY", Value: value, Mask: placeholder})

func newTestMasker() *Masker { return NewMasker(func() *Set { return testSet }) }

func TestADummyValueLeavesOrdinaryDataAlone(t *testing.T) {
	assert.Equal(t, "the latest text", NewSet(Text{Value: "test"}, Text{Value: "x"}).MaskString("the latest text"))
}

func TestEachFormIsMaskedWithoutAChangeOfLength(t *testing.T) {
	assert.Equal(t, "a "+placeholder+placeholder+".", testSet.MaskString("a "+value+value+"."))

	quoted, err := json.Marshal(value)
	require.NoError(t, err)
	for _, form := range []string{
		url.QueryEscape(value), url.PathEscape(value), string(quoted),
		strings.ReplaceAll(value, "/", `\/`), html.EscapeString(value),
	} {
		masked := testSet.MaskString(form)
		assert.Len(t, masked, len(form))
		assert.NotContains(t, masked, "0123456789", form)
	}

	for _, encoding := range []*base64.Encoding{base64.StdEncoding, base64.RawURLEncoding} {
		for _, user := range []string{"", "a", "ab", "x-access-token:"} {
			decoded, err := encoding.DecodeString(testSet.MaskString(encoding.EncodeToString([]byte(user + value + "\n"))))
			require.NoError(t, err)
			assert.Contains(t, string(decoded), placeholder[1:len(placeholder)-1], user)
		}
	}
}

func TestAValueThatContainsAnotherIsMaskedWhole(t *testing.T) {
	set := NewSet(Text{Value: "token-0123456789"}, Text{Value: "token-0123456789-rotated"})
	assert.Equal(t, strings.Repeat("*", 24), set.MaskString("token-0123456789-rotated"))
}

func TestAMaskerHoldsBackOnlyFromAWholeAnchor(t *testing.T) {
	for _, piece := range []string{"data: tokens", "ask", "task-", "data: sk-red\n\n", "\x00\x00\x00\x00\x02sk", placeholder} {
		assert.Equal(t, piece, string(newTestMasker().Next([]byte(piece))))
	}

	masker := newTestMasker()
	assert.Equal(t, "key ", string(masker.Next([]byte("key sk-r"))))
	assert.Equal(t, "sk-r", string(masker.Flush()))
}

func TestWhatIsHeldBackDoesNotShowHowGoodAGuessWas(t *testing.T) {
	for length := anchorLength + 1; length < len(value); length++ {
		right := newTestMasker().Next([]byte("x " + value[:length]))
		wrong := newTestMasker().Next([]byte("x " + value[:length-1] + "Z"))
		require.Equal(t, string(right), string(wrong), length)
	}
}

func TestAFinderReportsEachNameOnce(t *testing.T) {
	finder := testSet.NewFinder()
	assert.Empty(t, finder.Next([]byte("Bearer "+value[:2])))
	assert.Empty(t, finder.Next([]byte(value[2:9])))
	assert.Equal(t, []string{"KEY"}, finder.Next([]byte(value[9:])))
	assert.Empty(t, finder.Next([]byte(value)))
}

// FuzzMasker compares a stream that is cut into pieces with one that is masked whole.
func FuzzMasker(f *testing.F) {
	for size := range uint8(len(value) + 2) {
		f.Add("sk-rsk", " c2st sk-r", size)
	}
	f.Fuzz(func(t *testing.T, before, after string, size uint8) {
		stream := before + value + after + base64.StdEncoding.EncodeToString([]byte(before+value))
		masker := newTestMasker()
		var out []byte
		for rest := stream; rest != ""; {
			n := min(len(rest), int(size)+1)
			out = append(out, masker.Next([]byte(rest[:n]))...)
			rest = rest[n:]
		}
		out = append(out, masker.Flush()...)

		require.Len(t, out, len(stream))
		require.NotContains(t, string(out), value[:len(value)-1])
		// Only an anchor's bytes can be passed on before they are known to be the start of a form.
		whole := testSet.MaskString(stream)
		differing := 0
		for i := range out {
			if out[i] == whole[i] {
				differing = 0
				continue
			}
			differing++
			require.Equal(t, stream[i], out[i])
			require.Less(t, differing, anchorLength)
		}
	})
}
