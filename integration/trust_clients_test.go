package integration

import (
	"context"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
)

// In the tests of trust, TLS is terminated for api.test and not for plain.test. So a client reaches the first only if it
// trusts the sandbox's CA, and the second only if it still trusts the stand-in APIs' CA, which is in the image.

func (api *apiServers) terminatingProfile() string {
	return api.profile(httpTable("api.test", "allow = ['GET /**']"))
}

// withImageFiles runs a script on the host, in the container's root, as a step of an image's build would.
func withImageFiles(t testing.TB, script string) oci.SpecOpts {
	return func(ctx context.Context, client oci.Client, c *containers.Container, _ *oci.Spec) error {
		mounts, err := client.SnapshotService(c.Snapshotter).Mounts(ctx, c.SnapshotKey)
		if err != nil {
			return err
		}
		return mount.WithTempMount(ctx, mounts, func(root string) error {
			shell(t, "umask 022; cd "+root+"; "+script)
			return nil
		})
	}
}

// withRootAt puts the stand-in APIs' CA in the image, at an absolute path.
func (api *apiServers) withRootAt(t testing.TB, path string) oci.SpecOpts {
	return withImageFiles(t, "install -D -m 644 "+api.caFile+" ."+path)
}

// withPlainGoClient is like withGoClient, but sets no variable.
func withPlainGoClient(t testing.TB) oci.SpecOpts {
	dir := t.TempDir()
	shell(t, "cp "+toolsDir+"/goclient "+dir)
	return bind(dir+"/goclient", "/goclient", "ro")
}

// onBothHosts returns a script that runs a command for each of the two hosts, with $url set to a path on it.
func onBothHosts(path, command string) string {
	return fmt.Sprintf("for url in https://api.test%[1]s https://plain.test%[1]s; do %s || exit; done", path, command)
}

const (
	debianBundle = "/etc/ssl/certs/ca-certificates.crt"
	javaGet      = "$JAVA -Xshare:auto -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -cp /clients Get $url"
)

const javaGetSource = `public class Get {
	public static void main(String[] urls) throws Exception {
		java.net.URI.create(urls[0]).toURL().openStream().transferTo(System.out);
		System.out.print(System.getProperty("own.option", ""));
	}
}
`

// trustingClient is a command that fetches $url, which ends in path.
type trustingClient struct {
	workingCase
	path string
}

func fetching(name, path, command, stdout, heavy string) trustingClient {
	return trustingClient{workingCase{name, onBothHosts(path, command), strings.Repeat(stdout, 2), heavy}, path}
}

func (tc trustingClient) run(t *testing.T, c *container) {
	c.subtest(t, tc.name, func(t *testing.T, c *container) {
		if strings.Contains(tc.command, python) {
			notUnderEmulation(t, "Python 3.13 takes minutes to load there")
			needPython(t)
		}
		tc.workingCase.run(t, c)
		if !t.Failed() {
			c.awaitHTTPRecord("allowed GET api.test" + tc.path)
		}
	})
}

var trustingClients = []trustingClient{
	fetching("curl", "/curl", fetchPage+"$url", "ok\n", ""),
	fetching("git", "/files/repo/.git", "git ls-remote $url HEAD | cut -f2", "HEAD\n", ""),
	fetching("Go", "/go", "/goclient http $url", "HTTP/2.0 ok\n", ""),
	fetching("Python's urllib, requests and httpx", "/python", python+` -c 'import sys, urllib.request, requests, httpx2
url = sys.argv[1]
print(urllib.request.urlopen(url).status, requests.get(url).status_code, httpx2.get(url).status_code)' $url`,
		"200 200 200\n", ""),
	fetching("Node", "/node", "node /clients/fetch.mjs $url", "ok\n", "node"),
	fetching("Java", "/java", javaGet, "ok\nkept\n", "javac"),

	fetching("curl with no environment", "/bare-curl", "env -i /usr/bin/"+fetchPage+"$url", "ok\n", ""),
	fetching("Go with no environment", "/bare-go", "env -i /goclient http $url", "HTTP/2.0 ok\n", ""),
}

// packageClients do the same on every backend, and are slow to start on some.
var packageClients = []trustingClient{
	fetching("wget", "/wget", "/usr/bin/wget -q -O- $url", "ok\n", "wget"),
	fetching("pip", "/files/tool-1.0-py3-none-any.whl", python+" -m pip download -q --no-cache-dir --retries 0 "+
		"--disable-pip-version-check -d /tmp/wheels $url && ls /tmp/wheels && rm -r /tmp/wheels",
		"tool-1.0-py3-none-any.whl\n", ""),
	fetching("npm with a cafile", "/files/npm",
		"npm view --no-update-notifier --fetch-retries 0 --registry $url tool version", "1.0.0\n", "npm"),
	fetching("apt", "/apt", "/usr/lib/apt/apt-helper -qq -o APT::Sandbox::User=root download-file $url /tmp/apt && "+
		"cat /tmp/apt && rm /tmp/apt", "ok\n", "apt-get"),
	fetching("Python with no environment", "/bare-python", "env -i "+python+
		" -c 'import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).status)' $url", "200\n", ""),
}

// withJava gives a container $JAVA and the class Get, and an image the cacerts that Debian's JDKs link to.
func (api *apiServers) withJava(t *testing.T, clients string) oci.SpecOpts {
	if underEmulation || !hasProgram("javac") {
		return oci.Compose()
	}
	jdk := filepath.Dir(must(filepath.EvalSymlinks("/usr/bin/javac")))
	shell(t, fmt.Sprintf(`cd %s; %s/javac -J-XX:TieredStopAtLevel=1 %s
		%[2]s/keytool -J-XX:TieredStopAtLevel=1 -importcert -noprompt -storetype JKS -keystore cacerts -storepass changeit \
			-file %[4]s`, clients, jdk, writeFile(t, clients+"/Get.java", javaGetSource), api.caFile))

	opts := []oci.SpecOpts{
		withImageFiles(t, "install -D -m 644 "+clients+"/cacerts etc/ssl/certs/java/cacerts"),
		oci.WithEnv([]string{"JAVA=" + jdk + "/java", "JAVA_TOOL_OPTIONS=-Down.option='kept\n'"}),
	}
	for _, settings := range glob("/etc/java*") {
		opts = append(opts, bind(settings, settings, "ro"))
	}
	return oci.Compose(opts...)
}

func TestClientsTrustTheSandboxsCAAndWhatTheyDidBefore(t *testing.T) {
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	api := inet.api
	api.mux.Handle("/files/", http.StripPrefix("/files", http.FileServer(http.Dir(inet.files))))
	inet.publishNpmPackage(t)
	clients := t.TempDir()
	writeFile(t, clients+"/fetch.mjs", nodeFetch)
	java := api.withJava(t, clients)

	onEachBackend(t, api.terminatingProfile(), func(t *testing.T, h *host) {
		opts := []oci.SpecOpts{
			api.withRootAt(t, debianBundle), java, withPlainGoClient(t), bind(clients, "/clients", "ro"),
			oci.WithEnv([]string{"NODE_EXTRA_CA_CERTS=" + debianBundle}),
			withImageFiles(t, "echo cafile="+debianBundle+" >root/.npmrc; ln -s certs/ca-certificates.crt etc/ssl/cert.pem"),
		}
		if len(glob(toolsDir+"/python/bin/python3")) > 0 {
			opts = append(opts, withPython(t))
		}
		c := api.startSandbox(h, opts...)

		for _, client := range trustingClients {
			client.run(t, c)
		}
		if h.backend == "runc" {
			for _, client := range packageClients {
				client.run(t, c)
			}
		}
	})
}

func TestRootsCanStillBeAddedInARunningContainer(t *testing.T) {
	builtInBackendsOnly(t)
	notUnderEmulation(t, "update-ca-certificates takes minutes there")
	if len(glob("/usr/sbin/update-ca-certificates")) == 0 {
		t.Skip("update-ca-certificates is not installed")
	}
	inet := newFakeInternet(t)
	api := inet.api

	onEachBackend(t, api.terminatingProfile(), func(t *testing.T, h *host) {
		c := api.startSandbox(h, withPlainGoClient(t), api.withRootAt(t, "/corp/corp.crt"),
			withImageFiles(t, "install -D -m 644 "+inet.files+"/ca.pem ."+debianBundle+"; touch etc/ca-certificates.conf"))
		const certificateRejected = 60
		assert.Equal(t, certificateRejected, c.exec(fetchPage+"https://plain.test/").code)

		// Entrypoints that are written for an intercepting proxy install its CA this way too.
		c.succeeds(`cp "$NODE_EXTRA_CA_CERTS" /corp/proxy.crt`)
		c.succeeds("/usr/sbin/update-ca-certificates --fresh --localcertsdir /corp")
		assert.Contains(t, c.succeeds("cat "+debianBundle), c.succeeds("cat /etc/bulkhead-trust/ca.pem"))
		assert.Equal(t, strings.Repeat("ok\nok\nHTTP/2.0 ok\n", 2), c.succeeds(onBothHosts("/",
			fetchPage+"$url && env -i /usr/bin/"+fetchPage+"$url && /goclient http $url")))
	})
}

// TestAClientThatChoosesItsOwnRootsHasARemedy runs those in docs/trust.md. Only the file that it is given has the stand-in
// APIs' CA.
func TestAClientThatChoosesItsOwnRootsHasARemedy(t *testing.T) {
	builtInBackendsOnly(t)
	notUnderEmulation(t, pythonIsSlow)
	api := newFakeInternet(t).api
	api.mux.HandleFunc("/own/info/refs", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, "%040d\trefs/heads/main\n", 1)
	})
	requests := func(code string) string {
		return python + ` -W ignore -c 'import sys, requests; url = sys.argv[1]; s = requests.Session(); ` + code + `' $url`
	}
	const addCA = "cat /etc/bulkhead-trust/ca.pem /app/ca.pem >/tmp/roots.pem; "

	onEachBackend(t, api.terminatingProfile(), func(t *testing.T, h *host) {
		c := api.startSandbox(h, withPython(t), api.withRootAt(t, "/app/ca.pem"),
			oci.WithEnv([]string{"REQUESTS_CA_BUNDLE=", "CURL_CA_BUNDLE="}))
		for _, command := range []string{
			requests(`s.verify = "/tmp/roots.pem"; s.get(url); s.verify = False; s.get(url)`),
			"REQUESTS_CA_BUNDLE=$SSL_CERT_FILE " + requests(`s.get(url, verify="/tmp/roots.pem")`),
			"GIT_SSL_CAINFO=/tmp/roots.pem git ls-remote $url",
			"env -u GIT_SSL_CAINFO git -c http.sslCAInfo=/tmp/roots.pem ls-remote $url",
		} {
			c.succeeds(addCA + onBothHosts("/own", command))
		}
		if hasProgram("node") {
			c.succeeds(addCA + onBothHosts("/own", `NODE_EXTRA_CA_CERTS=/tmp/roots.pem node -e "fetch('$url')"`))
		}
	})
}
