// Package sandboxes keeps the table in which a backend finds the running sandbox that a pod's container is to join.
package sandboxes

import "sync"

// Table maps a key of the backend's choice to a running sandbox. The zero value is empty and safe for concurrent use.
type Table[S any] struct {
	mu      sync.Mutex
	running map[string]*S
}

// Get returns the sandbox under key, or nil.
func (t *Table[S]) Get(key string) *S {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.running[key]
}

// Put stores sandbox under key.
func (t *Table[S]) Put(key string, sandbox *S) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.set(key, sandbox)
}

// Delete removes the sandbox under key, if there is one.
func (t *Table[S]) Delete(key string) { t.Put(key, nil) }

// Update calls update with the sandbox under key, or nil, and stores the sandbox that it returns. Nil removes the
// entry. The result is stored even if update also returns an error, so that clean-up can find a sandbox that is half
// set up.
//
// The table stays locked during the call, so update must not use it.
func (t *Table[S]) Update(key string, update func(current *S) (*S, error)) error {
	t.mu.Lock()
	defer t.mu.Unlock()

	sandbox, err := update(t.running[key])
	t.set(key, sandbox)
	return err
}

// set stores or removes an entry. The caller must hold t.mu.
func (t *Table[S]) set(key string, sandbox *S) {
	if sandbox == nil {
		delete(t.running, key)
		return
	}
	if t.running == nil {
		t.running = map[string]*S{}
	}
	t.running[key] = sandbox
}
