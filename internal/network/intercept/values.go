package intercept

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network/scrub"
)

const (
	// maxFileAge is how long what a secret's file had is used without reading it again.
	maxFileAge = 100 * time.Millisecond
	// maxValuesPerPlaceholder is how many of a rotated file's latest values are masked.
	maxValuesPerPlaceholder = 4
)

// valueStore knows the values that placeholders stand for, and those that they have stood for.
type valueStore struct {
	readSecret func(ctx context.Context, name string) (string, error)

	// readMu is held while a file is read, and guards files.
	readMu sync.Mutex
	// files has the latest reading of each secret's file, by the secret's name.
	files map[string]fileReading

	// mu guards known, which has the oldest value first.
	mu    sync.Mutex
	known []scrub.Text

	// valueSet has the texts in known, and placeholderSet the placeholders that are in use.
	valueSet, placeholderSet atomic.Pointer[scrub.Set]
}

type fileReading struct {
	path, value string
	err         error
	at          time.Time
}

func newValueStore(readSecret func(ctx context.Context, name string) (string, error)) *valueStore {
	v := &valueStore{readSecret: readSecret, files: map[string]fileReading{}}
	v.valueSet.Store(scrub.NewSet())
	v.placeholderSet.Store(scrub.NewSet())
	return v
}

func (v *valueStore) masks() *scrub.Set        { return v.valueSet.Load() }
func (v *valueStore) placeholders() *scrub.Set { return v.placeholderSet.Load() }

// masksWith returns a function that gives the values that are known when it is called, together with a request's own texts. The
// values that the request has sent stay masked however often their files are rotated, since its response is the likeliest echo.
func (v *valueStore) masksWith(sent, basic []scrub.Text) func() *scrub.Set {
	var mu sync.Mutex
	var base, combined *scrub.Set
	return func() *scrub.Set {
		mu.Lock()
		defer mu.Unlock()
		if v.masks() == base {
			return combined
		}

		var forgotten []scrub.Text
		base, forgotten = v.masksAndForgotten(sent)
		combined = base
		if texts := slices.Concat(forgotten, basic); len(texts) > 0 {
			combined = base.With(texts...)
		}
		return combined
	}
}

// masksAndForgotten returns the set of the known values, and those of the texts that it does not have.
func (v *valueStore) masksAndForgotten(texts []scrub.Text) (*scrub.Set, []scrub.Text) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.masks(), slices.DeleteFunc(slices.Clone(texts), func(text scrub.Text) bool { return slices.Contains(v.known, text) })
}

// update must be called before any request uses the credentials.
func (v *valueStore) update(credentials []credential) {
	var placeholders []scrub.Text
	for _, c := range credentials {
		placeholders = append(placeholders, scrub.Text{Name: c.Env, Value: c.placeholder})
		if c.File == "" {
			v.remember(c, c.value)
		}
	}
	v.placeholderSet.Store(scrub.NewSet(placeholders...))
}

// remember has a value masked from now on.
func (v *valueStore) remember(c credential, value string) {
	text := scrub.Text{Value: value, Mask: c.placeholder}
	v.mu.Lock()
	defer v.mu.Unlock()
	if i := slices.Index(v.known, text); i >= 0 {
		// A file that has gone back to an earlier value has it as its latest.
		v.known = append(slices.Delete(v.known, i, i+1), text)
		return
	}

	v.known = append(v.known, text)
	var indexes []int
	for i, other := range v.known {
		if other.Mask == c.placeholder {
			indexes = append(indexes, i)
		}
	}
	if len(indexes) <= maxValuesPerPlaceholder {
		v.valueSet.Store(v.masks().With(text))
		return
	}
	v.known = slices.Delete(v.known, indexes[0], indexes[0]+1)
	v.valueSet.Store(scrub.NewSet(v.known...))
}

// valueOf returns what a placeholder stands for now. A file that cannot be read gives an error and never an earlier value, so
// removing it takes the secret away.
func (v *valueStore) valueOf(ctx context.Context, c credential) (string, error) {
	if c.File == "" {
		return c.value, nil
	}

	v.readMu.Lock()
	defer v.readMu.Unlock()
	reading := v.files[c.Env]
	if reading.path != c.File || time.Since(reading.at) > maxFileAge {
		// Other requests get this result too, so the end of this one must not spoil it.
		reading.value, reading.err = v.readSecret(context.WithoutCancel(ctx), c.Env)
		reading.path = c.File
		reading.at = time.Now()
		v.files[c.Env] = reading
	}
	if reading.err != nil {
		return "", &secretError{name: c.Env, cause: reading.err}
	}
	v.remember(c, reading.value)
	return reading.value, nil
}

// secretError means that a secret's file cannot be read. The cause has a path of the host's, so the workload is not told it.
type secretError struct {
	name  string
	cause error
}

func (e *secretError) Error() string {
	return fmt.Sprintf("the file of the secret %s cannot be read", e.name)
}
