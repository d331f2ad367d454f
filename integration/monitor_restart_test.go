package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMonitorBudgetLastsForTheContainer(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	const profile = "monitor = { events = ['write'], max_log = '20KiB' }"
	flood := fmt.Sprintf("for i in $(seq %d); do : >>/root/file; done", 150)
	onEachBackendIn(t, "k8s.io", profile, func(t *testing.T, h *host) {
		id := newID()
		c := h.newContainer(id, flood)
		c.start(nil).finish()
		first := len(h.auditEvents(id, "write"))
		require.Positive(t, first)
		c.start(nil).finish()
		assert.Len(t, h.auditEvents(id, "write"), first, "a restart has no new budget")
		if testing.Short() {
			return
		}

		c.remove()
		h.newContainer(id, flood).start(nil).finish()
		assert.Greater(t, len(h.auditEvents(id, "write")), first, "a new container with the same name has")

		// The kubelet gives each run of a container a new ID.
		pause := h.startPod()
		writesOf := func(name string) int {
			app := h.newContainer(newID(), flood, inPod(pause),
				annotate("io.kubernetes.cri.container-name", name)).start(nil)
			app.finish()
			return len(h.auditEvents(app.meta.ID(), "write"))
		}
		assert.Positive(t, writesOf("app"))
		assert.Zero(t, writesOf("app"))
		assert.Positive(t, writesOf("sidecar"))
	})
}

func TestMonitorDenialLastsForTheContainer(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	const rule = "monitor.rules = [{ name = 'no tool', event = 'exec', program = '/link', action = 'deny' }]"
	onEachBackend(t, rule, func(t *testing.T, h *host) {
		// install runs the container once without the rule, which leaves the tool in its snapshot.
		install := func(script string) *container {
			c := h.newContainer(newID(),
				`[ -e /installed ] || {
					mkdir /opt; echo 'echo ran' >/opt/tool; chmod +x /opt/tool; ln -s /opt/tool /link
					: >/installed; exit
				}
				`+script)
			withRule := readFile(h.policy)
			writeFile(t, h.policy, strings.Replace(withRule, rule, "", 1))
			require.Equal(t, result{}, c.start(nil).finish())
			writeFile(t, h.policy, withRule)
			return c
		}

		c := install("rm -f /link 2>/dev/null; /opt/tool 2>/dev/null; echo done")
		assert.Equal(t, "done\n", c.start(nil).finish().stdout)
		assert.Equal(t, "done\ndone\n", c.start(nil).finish().stdout, "the tool stays denied without its symlink")
		if testing.Short() {
			return
		}

		c = install("/moved/tool 2>/dev/null; mv /opt /moved; /moved/tool 2>/dev/null; echo done")
		assert.Equal(t, "done\n", c.start(nil).finish().stdout)
		assert.Contains(t, h.requireRefused("backend.none", c.create(nil)), "/opt/tool has been moved or replaced")
	})
}
