package sandboxes

import (
	"errors"
	"runtime"
	"sync"
	"testing"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

type sandbox struct{ members int }

var (
	pause = &backends.Instance{Namespace: "ns", ID: "pod", SandboxID: "pod"}
	app   = &backends.Instance{Namespace: "ns", ID: "app", SandboxID: "pod"}
	// namesake has the pod's ID in another containerd namespace.
	namesake = &backends.Instance{Namespace: "other", ID: "pod", SandboxID: "pod"}
)

func TestOnlyThePauseContainerOwnsAPod(t *testing.T) {
	if !IsOwner(pause) || IsOwner(app) {
		t.Errorf("IsOwner is %t for the pause container and %t for another", IsOwner(pause), IsOwner(app))
	}
}

func TestPutGetDelete(t *testing.T) {
	var table Table[sandbox]
	table.Delete(pause)

	pod := &sandbox{}
	table.Put(pause, pod)
	if table.Get(app) != pod || table.Get(namesake) != nil {
		t.Fatalf("after Put the table holds %v", table.running)
	}

	table.Delete(pause)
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
		joins.Go(func() { _ = table.Update(pause, join) })
	}
	joins.Wait()

	if got := table.Get(app).members; got != members {
		t.Errorf("the sandbox has %d members, want %d", got, members)
	}
}

func TestUpdateStoresItsResultDespiteAnError(t *testing.T) {
	var table Table[sandbox]
	pod := &sandbox{}
	failure := errors.New("half set up")

	err := table.Update(pause, func(*sandbox) (*sandbox, error) { return pod, failure })
	if !errors.Is(err, failure) || table.Get(app) != pod {
		t.Errorf("got %v, and the table holds %v", err, table.running)
	}
}
