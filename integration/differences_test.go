package integration

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// everydayProbe is a probe of integration/everyday in one directory, or one that the client's exec makes.
type everydayProbe struct {
	name string
	run  func(s *probedSandbox) string
}

// probedDirectories are where the file probes run. Only a pod has the volume.
var probedDirectories = map[string]string{"root": "/var/probes", "tmp": "/tmp", "bind": "/work", "volume": "/volume"}

// execProbes need something of the client: a terminal, or another user.
var execProbes = []struct {
	name, script string
	change       func(*specs.Process)
}{
	{"exec/user", "id -u; id -G; echo $HOME", asTheUser},
	{"exec/reopen-stdout", "echo reopened >/dev/stdout", asTheUser},
	{"exec/terminal", "test -t 0 && stty -a | grep -o ' icanon'", withTerminal},
	{"exec/terminal-name", "tty | tr -d 0-9", withTerminal},
	{"exec/dev-tty", "echo prompt >/dev/tty", withTerminal},
}

func asTheUser(p *specs.Process) {
	p.User = specs.User{UID: 1000, GID: 1000, AdditionalGids: []uint32{2000}}
}
func withTerminal(p *specs.Process) { p.Terminal = true }

func everydayProbes(t *testing.T, placement string) (probes []everydayProbe) {
	list := func(group string) []string { return strings.Fields(shell(t, toolsDir+"/everyday list "+group)) }
	add := func(name string, run func(s *probedSandbox) string) {
		probes = append(probes, everydayProbe{name, run})
	}

	for _, name := range list("file") {
		for _, place := range slices.Sorted(maps.Keys(probedDirectories)) {
			// overlayfs has O_TMPFILE only since Linux 6.10, so there the result depends on the host.
			onOverlay := place == "root" || place == "tmp"
			if place == "volume" && placement == alone || name == "tmpfile" && onOverlay {
				continue
			}
			dir := probedDirectories[place] + "/" + name
			add(place+"/"+name, func(s *probedSandbox) string { return s.inApp.run(name, dir, nil) })
		}
	}
	for _, name := range list("shared") {
		withHost := func(dir string, onHost func(*probedSandbox) string) func(*probedSandbox) string {
			return func(s *probedSandbox) string {
				return s.inApp.run(name, dir+"/host-"+name, func(action string) string {
					return s.onHost.run(action, onHost(s)+"/host-"+name, nil)
				})
			}
		}
		add("bind/host-"+name, withHost("/work", func(s *probedSandbox) string { return s.work }))
		// This is how docker cp reaches a running container.
		if name == "reads" || name == "replaces" || name == "creates" {
			add("root/host-"+name, withHost("/var", func(s *probedSandbox) string { return s.app.bundle() + "/rootfs/var" }))
		}
		if placement != inAPod {
			continue
		}
		for place, dir := range map[string]string{"volume": "/volume/sidecar-" + name, "shm": "/dev/shm/sidecar-" + name} {
			add(place+"/sidecar-"+name, func(s *probedSandbox) string {
				return s.inApp.run(name, dir, func(action string) string { return s.inSidecar.run(action, dir, nil) })
			})
		}
	}
	for _, probe := range execProbes {
		add(probe.name, func(s *probedSandbox) string {
			got := s.app.startExec(probe.script, strings.NewReader(""), probe.change).finish()
			return fmt.Sprintf("%q, exit code %d", got.stdout, got.code)
		})
	}
	// These can end the container, and gVisor does not give the network namespace its addresses back for the next one.
	var last []everydayProbe
	for _, name := range list("system") {
		probe := everydayProbe{name, func(s *probedSandbox) string { return s.inApp.run(name, "/var/probes/"+name, nil) }}
		if strings.HasSuffix(name, "-beyond") || strings.HasSuffix(name, "-init") {
			last = append(last, probe)
		} else {
			probes = append(probes, probe)
		}
	}
	return append(probes, last...)
}

// runProbes returns each probe's result. A container that a probe ends is replaced.
func (s *probedSandbox) runProbes(probes []everydayProbe) map[string]string {
	results := map[string]string{}
	for _, probe := range probes {
		results[probe.name] = probe.run(s)
		if results[probe.name] == containerEnded {
			s.Logf("%s ended the container with code %d: %.300s", probe.name, s.app.wait(), s.app.stderr.String())
			s.app.remove()
			s.app, s.inApp = s.startProber(s.appSpec)
		}
	}
	return results
}

// TestEverydayProbesDifferOnlyAsDocumented compares each backend with the stock runc shim, and the differences with
// docs/differences.md.
func TestEverydayProbesDifferOnlyAsDocumented(t *testing.T) {
	queueFirst(t)
	for _, placement := range []string{alone, inAPod} {
		t.Run(placement, func(t *testing.T) {
			probes := everydayProbes(t, placement)
			stock := probeOn(t, "stock", placement, "", probes)
			for name, result := range stock {
				require.NotRegexp(t, "failed: |"+containerEnded, result, "%s does not work on the stock shim", name)
			}

			onBackends(t, func(t *testing.T, backend string) {
				rows := slices.DeleteFunc(readDifferences(t), func(d difference) bool { return !d.appliesTo(backend, placement) })
				got := probeOn(t, backend, placement, "", probes)
				compareWithTable(t, rows, stock, got)
				tryWorkarounds(t, backend, placement, rows, probes, stock)
			})
		})
	}
}

// scope is a test whose clean-up can be run before it ends.
type scope struct {
	testing.TB
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

func (s *scope) close() {
	for _, cleanup := range s.cleanups {
		defer cleanup()
	}
}

// probeOn runs probes in a new sandbox, and removes it. It makes no subtest, which -run could leave out.
func probeOn(t *testing.T, backend, placement, settings string, probes []everydayProbe, opts ...oci.SpecOpts) map[string]string {
	inner := &scope{TB: t}
	defer inner.close()
	namespace := map[string]string{alone: "default", inAPod: "k8s.io"}[placement]
	h := newHost(inner, sharedDaemon(t), namespace).withProfile(backend, settings)
	return newProbedSandbox(h, placement, opts...).runProbes(probes)
}

func compareWithTable(t *testing.T, rows []difference, stock, got map[string]string) {
	differing := 0
	for _, name := range slices.Sorted(maps.Keys(stock)) {
		listed := slices.ContainsFunc(rows, func(d difference) bool { return d.covers(name) })
		switch differs := got[name] != stock[name]; {
		case differs && !listed:
			t.Errorf("%s is not in the table: it gives %q, and the stock shim %q", name, got[name], stock[name])
		case listed && !differs:
			t.Errorf("%s is in the table, but gives %q as the stock shim does", name, got[name])
		case differs:
			differing++
			t.Logf("%s gives %q, and the stock shim %q", name, got[name], stock[name])
		}
	}
	t.Logf("%d of %d probes differ as the table says", differing, len(stock))

	for _, row := range rows {
		for _, name := range row.alternatives {
			assert.Equal(t, stock[name], got[name], "%s is named as a workaround", name)
		}
	}
}

// tryWorkarounds runs the probes of the rows that name a setting or an annotation again, with all of those.
func tryWorkarounds(t *testing.T, backend, placement string, rows []difference, probes []everydayProbe, stock map[string]string) {
	rows = slices.DeleteFunc(rows, func(d difference) bool { return len(d.settings)+len(d.annotations) == 0 })
	probes = slices.DeleteFunc(slices.Clone(probes), func(probe everydayProbe) bool {
		return !slices.ContainsFunc(rows, func(d difference) bool { return d.covers(probe.name) })
	})
	if len(probes) == 0 {
		return
	}

	var settings, keys []string
	var opts []oci.SpecOpts
	for _, row := range rows {
		settings = append(settings, row.settings...)
		for _, annotation := range row.annotations {
			key, value, _ := strings.Cut(annotation, "=")
			opts = append(opts, annotate(key, value))
			keys = append(keys, strconv.Quote(key))
		}
	}
	settings = append(settings, "annotations.allow = ["+strings.Join(keys, ", ")+"]")
	slices.Sort(settings)
	profile := strings.Join(slices.Compact(settings), "\n")
	for name, result := range probeOn(t, backend, placement, profile, probes, opts...) {
		assert.Equal(t, stock[name], result, "%s, with the table's workarounds", name)
	}
}

func TestTheTableOfDifferencesNamesOnlyProbes(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	probes := everydayProbes(t, inAPod)
	for _, row := range readDifferences(t) {
		for _, pattern := range slices.Concat(row.probes, row.alternatives) {
			matches := func(probe everydayProbe) bool { return must(path.Match(pattern, probe.name)) }
			assert.True(t, slices.ContainsFunc(probes, matches), "no probe matches %s", pattern)
		}
	}
}
