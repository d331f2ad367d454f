package sandboxes

import (
	"sync"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// Table holds a backend's own state for each sandbox, such as its process or its VM. Any container of a sandbox finds
// the same entry. The zero value is empty and safe for concurrent use.
type Table[S any] struct {
	mu      sync.Mutex
	running map[string]*S
}

// Get returns a container's sandbox, or nil.
func (t *Table[S]) Get(inst *backends.Instance) *S {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.running[key(inst)]
}

// Put stores a container's sandbox.
func (t *Table[S]) Put(inst *backends.Instance, sandbox *S) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.set(inst, sandbox)
}

// Delete removes a container's sandbox, if there is one.
func (t *Table[S]) Delete(inst *backends.Instance) { t.Put(inst, nil) }

// Update calls update with a container's sandbox, or nil, and stores the sandbox that it returns. Nil removes the
// entry. The result is stored even if update also returns an error, so that clean-up can find a sandbox that is half
// set up.
//
// The table stays locked during the call, so update must not use it.
func (t *Table[S]) Update(inst *backends.Instance, update func(current *S) (*S, error)) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	sandbox, err := update(t.running[key(inst)])
	t.set(inst, sandbox)
	return err
}

// set stores or removes an entry. The caller must hold t.mu.
func (t *Table[S]) set(inst *backends.Instance, sandbox *S) {
	if sandbox == nil {
		delete(t.running, key(inst))
		return
	}
	if t.running == nil {
		t.running = map[string]*S{}
	}
	t.running[key(inst)] = sandbox
}
