package sandboxes

import (
	"errors"
	"runtime"
	"sync"
	"testing"
)

type sandbox struct{ members int }

func TestPutGetDelete(t *testing.T) {
	var table Table[sandbox]
	table.Delete("pod")

	pod := &sandbox{}
	table.Put("pod", pod)
	if table.Get("pod") != pod || table.Get("other") != nil {
		t.Fatalf("after Put the table holds %v", table.running)
	}

	table.Delete("pod")
	if len(table.running) != 0 {
		t.Errorf("after Delete the table holds %v", table.running)
	}
}

func TestConcurrentUpdatesShareOneSandbox(t *testing.T) {
	const members = 50
	var table Table[sandbox]
	join := func(current *sandbox) (*sandbox, error) {
		if current == nil {
			current = &sandbox{}
		}
		runtime.Gosched()
		current.members++
		return current, nil
	}

	var joins sync.WaitGroup
	for range members {
		joins.Go(func() { _ = table.Update("pod", join) })
	}
	joins.Wait()

	if got := table.Get("pod").members; got != members {
		t.Errorf("the sandbox has %d members, want %d", got, members)
	}
}

func TestUpdateStoresItsResultDespiteAnError(t *testing.T) {
	var table Table[sandbox]
	pod := &sandbox{}
	failure := errors.New("half set up")

	err := table.Update("pod", func(*sandbox) (*sandbox, error) { return pod, failure })
	if !errors.Is(err, failure) || table.Get("pod") != pod {
		t.Errorf("got %v, and the table holds %v", err, table.running)
	}
}
