package integration

import (
	"archive/zip"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/integration/standin"
)

const (
	codingAgentGuide  = "../docs/coding-agent.md"
	codingAgentPolicy = "../contrib/policies/coding-agent.toml"
)

// guideStep is a command in a guide, and the output that the guide shows for it.
type guideStep struct{ command, output string }

// codeBlocks returns the text of a page's fenced blocks in one language.
func codeBlocks(page, language string) (blocks []string) {
	for _, match := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```$").FindAllStringSubmatch(page, -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

// guideSteps returns the commands in a page's console blocks. A command goes on after a backslash, and to the end of a
// here-document.
func guideSteps(page string) (steps []guideStep) {
	for line := range strings.Lines(strings.Join(codeBlocks(page, "console"), "")) {
		if command, found := strings.CutPrefix(line, "$ "); found {
			steps = append(steps, guideStep{command: command})
			continue
		}
		step := &steps[len(steps)-1]
		inDocument := strings.Contains(step.command, "<<'END'") && !strings.HasSuffix(step.command, "\nEND\n")
		if inDocument || strings.HasSuffix(step.command, "\\\n") {
			step.command += line
		} else {
			step.output += line
		}
	}
	return steps
}

// pattern returns a regular expression for the step's whole output, in which [...] stands for any text.
func (s guideStep) pattern() string {
	return "(?s)^" + strings.ReplaceAll(regexp.QuoteMeta(s.output), regexp.QuoteMeta("[...]"), ".*") + "$"
}

func TestGuideQuotesThePolicyAsShipped(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	quotes := codeBlocks(readFile(codingAgentGuide), "toml")
	require.NotEmpty(t, quotes)
	for _, quote := range quotes {
		assert.Contains(t, readFile(codingAgentPolicy), quote)
	}
}

// TestGuideRunsACodingAgent starts after make install, which TestInstalledBulkheadNeedsNoCheckout covers.
func TestGuideRunsACodingAgent(t *testing.T) {
	needClients(t)
	notUnderEmulation(t, pythonIsSlow)
	needBackend(t, "gvisor")
	api := newFakeInternet(t).api
	repository := api.serveGit("github.com")
	api.mux.HandleFunc("POST api.anthropic.com/v1/messages",
		standin.Model{Key: anthropicKey, Reply: []string{"Hello", "!"}}.ServeAnthropic)
	api.inet.publishWheels(t, "anthropic")
	api.becomeTheInternet(t)
	image := api.makePythonImage(t)
	mountForTest(t, "tmpfs", "/srv", "tmpfs", 0, "mode=755")

	follow := func(t *testing.T, client string) {
		const ownPolicy = "version = 1 # The operator's own.\n"
		writeFile(t, "/etc/bulkhead/policy.toml", ownPolicy)
		t.Cleanup(func() { shell(t, "rm -f /etc/bulkhead/policy.toml* /var/log/bulkhead/audit.jsonl") })
		shell(t, "rm -f /var/log/bulkhead/audit.jsonl; "+client+" load -i "+image)
		t.Cleanup(func() { runCommand(nil, "sh", "-c", client+" rm --force agent") })

		// The one change to the commands keeps the container's cgroup under the test run's own.
		prelude := fmt.Sprintf(`export ANTHROPIC_API_KEY=%s GITHUB_TOKEN=%s; cd ..; exec 2>&1
			docker() { [ $1 != run ] || { shift; set -- run --cgroup-parent %s "$@"; }; command %s "$@"; }
			`, anthropicKey, gitToken, cgroupRoot, client)
		steps := guideSteps(readFile(codingAgentGuide))
		require.NotEmpty(t, steps)
		for _, step := range steps {
			output := runCommand(nil, "sh", "-c", prelude+step.command).stdout
			t.Logf("$ %s%s", step.command, output)
			require.Regexp(t, step.pattern(), output, step.command)
		}
		assert.Equal(t, "* main\n", shell(t, "git -C "+repository+" branch"))
		assert.Equal(t, ownPolicy, readFile("/etc/bulkhead/policy.toml"))
	}
	t.Run("docker", func(t *testing.T) {
		d, docker := startDocker(t)
		newHost(t, d, "moby")
		follow(t, strings.Join(docker, " "))
	})
	t.Run("nerdctl", func(t *testing.T) {
		newHost(t, startNerdctl(t), "default")
		follow(t, "nerdctl")
	})
}

// becomeTheInternet makes the host use the fake internet's resolver and trust its CA, so that a policy need name neither.
// Both files are in the test run's own overlay on /etc.
func (api *apiServers) becomeTheInternet(t *testing.T) {
	for path, text := range map[string]string{
		"/etc/resolv.conf":                   "nameserver " + resolverAddress + "\n",
		"/etc/ssl/certs/ca-certificates.crt": api.ca.PEM(),
	} {
		original := readFile(path)
		t.Cleanup(func() { writeFile(t, path, original) })
		writeFile(t, path, text)
	}
}

// makePythonImage returns the archive of a stand-in for the image python:3.13. It has Python, pip, git and the roots of
// the fake internet, and no Python package but pip.
func (api *apiServers) makePythonImage(t *testing.T) string {
	root := t.TempDir()
	writeScript(t, root+"/bin/python", `exec `+python+` "$@"`)
	// Compiling every module of the SDK would take most of the test's time.
	writeScript(t, root+"/bin/pip", `PIP_NO_COMPILE=0 exec `+python+` -m pip "$@"`)
	writeFile(t, root+"/etc/ssl/certs/ca-certificates.crt", api.ca.PEM()+readFile(api.inet.files+"/ca.pem"))
	archive := t.TempDir() + "/python.tar"
	shell(t, fmt.Sprintf(`root=%s; mkdir $root/python; cp -R %[2]s/bin %[2]s/usr $root/python
		rm $root/python/usr/lib/python3*/EXTERNALLY-MANAGED
		./copy-programs $root git printenv
		./mkimage -n python:3.13 -a $root %[3]s`, root, needPython(t), archive))
	return archive
}

// publishWheels puts one of the tests' Python packages on the fake PyPI, with those that it needs. It makes each wheel
// again from the installed files.
func (inet *fakeInternet) publishWheels(t *testing.T, project string) {
	project = strings.ToLower(strings.ReplaceAll(project, "_", "-"))
	packages := needPython(t) + "/packages"
	index := inet.files + "/simple/" + project + "/index.html"
	installed := glob(packages + "/" + strings.ReplaceAll(project, "-", "_") + "-*.dist-info")
	if len(installed) == 0 || readFile(index) != "" {
		return // Another platform needs it, or it is there already.
	}
	info := installed[0]

	wheel := strings.TrimSuffix(filepath.Base(info), ".dist-info") + "-py3-none-any.whl"
	writeFile(t, index, `<a href="https://files.pythonhosted.org/`+wheel+`">`+wheel+`</a>`)
	file := must(os.Create(inet.files + "/" + wheel))
	defer file.Close()
	archive := zip.NewWriter(file)
	for record := range strings.Lines(readFile(info + "/RECORD")) {
		if name, _, _ := strings.Cut(record, ","); filepath.IsLocal(name) {
			must(io.WriteString(must(archive.CreateHeader(&zip.FileHeader{Name: name})), readFile(packages+"/"+name)))
		}
	}
	require.NoError(t, archive.Close())

	for _, needed := range regexp.MustCompile(`(?m)^Requires-Dist: ([\w-]+)(.*)`).FindAllStringSubmatch(
		readFile(info+"/METADATA"), -1) {
		if !strings.Contains(needed[2], "extra") {
			inet.publishWheels(t, needed[1])
		}
	}
}
