package fakebackend

import (
	"context"
	"slices"
	"sync"
)

// Calls returns the calls so far. Each is a method's name and a container's ID, such as "Start app".
func (b *Backend) Calls() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.calls)
}

// Intercept runs hook at the beginning of each later call of a method. If hook returns an error, the call fails with
// it. A nil hook removes the earlier one.
func (b *Backend) Intercept(method string, hook func(context.Context) error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.hooks[method] = hook
}

// Fail makes each later call of a method fail with err.
func (b *Backend) Fail(method string, err error) {
	b.Intercept(method, func(context.Context) error { return err })
}

// FailOnce makes the next call of a method fail with err.
func (b *Backend) FailOnce(method string, err error) {
	b.Intercept(method, func(context.Context) error {
		b.Intercept(method, nil)
		return err
	})
}

// Block makes each call of a method wait until release is called, or until the call's context is done.
func (b *Backend) Block(method string) (release func()) {
	released := make(chan struct{})
	b.Intercept(method, func(ctx context.Context) error {
		select {
		case <-released:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	return sync.OnceFunc(func() { close(released) })
}

func (b *Backend) call(ctx context.Context, method, id string) error {
	b.mu.Lock()
	b.calls = append(b.calls, method+" "+id)
	hook := b.hooks[method]
	b.mu.Unlock()

	if hook == nil {
		return nil
	}
	return hook(ctx)
}
