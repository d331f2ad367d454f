package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMonitorBudgetLastsForTheContainer(t *testing.T) {
	const profile = "monitor = { events = ['write'], max_log = '20KiB' }"
	flood := fmt.Sprintf("for i in $(seq %d); do : >>/root/file; done", 150)
	inNamespace(t, "k8s.io", profile, func(t *testing.T, n *node) {
		id := newID()
		b := n.define(id, flood)
		b.start(nil).finish()
		first := len(n.events(id, "write"))
		require.Positive(t, first)
		b.start(nil).finish()
		assert.Len(t, n.events(id, "write"), first, "a restart has no new budget")
		if testing.Short() {
			return
		}

		b.remove()
		n.define(id, flood).start(nil).finish()
		assert.Greater(t, len(n.events(id, "write")), first, "a new container with the same name has")

		// The kubelet gives each run of a container a new ID.
		pause := n.startPod()
		writesOf := func(name string) int {
			app := n.define(newID(), flood, inPod(pause), annotate("io.kubernetes.cri.container-name", name)).start(nil)
			app.finish()
			return len(n.events(app.container.ID(), "write"))
		}
		assert.Positive(t, writesOf("app"))
		assert.Zero(t, writesOf("app"))
		assert.Positive(t, writesOf("sidecar"))
	})
}

func TestMonitorDenialLastsForTheContainer(t *testing.T) {
	const rule = "monitor.rules = [{ name = 'no tool', event = 'exec', program = '/link', action = 'deny' }]"
	onEachBackend(t, rule, func(t *testing.T, n *node) {
		// A run before the rule's has installed the tool in the container's snapshot.
		install := func(script string) *box {
			b := n.define(newID(), `[ -e /installed ] || { mkdir /opt; echo 'echo ran' >/opt/tool; chmod +x /opt/tool; ln -s /opt/tool /link; : >/installed; exit; }
				`+script)
			withRule := read(n.policy)
			write(t, n.policy, strings.Replace(withRule, rule, "", 1))
			require.Equal(t, result{}, b.start(nil).finish())
			write(t, n.policy, withRule)
			return b
		}

		b := install("rm -f /link 2>/dev/null; /opt/tool 2>/dev/null; echo done")
		assert.Equal(t, "done\n", b.start(nil).finish().stdout)
		assert.Equal(t, "done\ndone\n", b.start(nil).finish().stdout, "the tool stays denied without its symlink")
		if testing.Short() {
			return
		}

		b = install("/moved/tool 2>/dev/null; mv /opt /moved; /moved/tool 2>/dev/null; echo done")
		assert.Equal(t, "done\n", b.start(nil).finish().stdout)
		assert.Contains(t, n.requireRefused("backend.none", b.create(nil)), "/opt/tool has been moved or replaced")
	})
}
