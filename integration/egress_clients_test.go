package integration

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
)

// These are the real clients that TestEgressByNameIsInvisibleToClients runs, and what they fetch.

const (
	fetchPage   = "curl -sSf -m 60 "
	pipDownload = "python3 -m pip download -q --no-cache-dir --disable-pip-version-check --retries 0 --timeout 60 " +
		"-d /tmp/wheels -i https://site.test/simple tool && ls /tmp/wheels"
)

var realClients = []workingCase{
	{name: "curl", command: fetchPage + "http://site.test/ https://site.test/", stdout: "served\nserved\n"},
	{name: "git over HTTPS", stdout: "first\n",
		command: "git clone -q https://site.test/git/repo /tmp/https && git -C /tmp/https log --format=%s"},
	{name: "git's own protocol", stdout: "first\n",
		command: "timeout 60 git clone -q git://site.test/repo /tmp/git && git -C /tmp/git log --format=%s"},
	{name: "pip", command: pipDownload, stdout: "tool-1.0-py3-none-any.whl\n"},
	{name: "npm", heavy: "npm", stdout: "installed\n", command: `mkdir /tmp/app && cd /tmp/app &&
		npm install --silent --no-audit --no-update-notifier --fetch-retries 0 --registry https://site.test/npm/ tool &&
		cat node_modules/tool/README`},
	{name: "apt", heavy: "apt-get", stdout: "one_1_all.deb\nthree_1_all.deb\ntwo_1_all.deb\n",
		command: `mkdir -p /tmp/apt/lists/partial /tmp/apt/debs && cd /tmp/apt/debs && export APT_CONFIG=/clients/apt.conf &&
		apt-get -qq update >&2 && apt-get -qq download one two three >&2 && ls`},
	{name: "Node's fetch", heavy: "node", command: "node /clients/fetch.mjs http://site.test/ https://site.test/",
		stdout: "served\nserved\n"},
	{name: "Go's HTTP client", command: "/goclient http http://site.test/ http://site.test/ https://site.test/",
		stdout: "HTTP/1.1 served\nHTTP/1.1 served\nHTTP/2.0 served\n"},
	// Java asks to upgrade each cleartext request to HTTP/2, and the server declines.
	{name: "Java's HTTP client", heavy: "javac", stdout: "HTTP_1_1 served\nHTTP_1_1 served\nHTTP_2 served\n",
		command: "$JAVA -Xshare:auto -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -cp /clients Fetch " +
			"http://site.test/ http://site.test/ https://site.test/"},
	{name: "a WebSocket", command: "/goclient websocket ws://site.test/websocket", stdout: "echoed\n"},
	{name: "a WebSocket over TLS", command: "/goclient websocket wss://site.test/websocket", stdout: "echoed\n"},
	{name: "gRPC in cleartext", command: "/goclient grpc site.test:50051", stdout: "SERVING SERVING\n"},
	{name: "gRPC over TLS", command: "/goclient grpcs site.test:50052", stdout: "SERVING SERVING\n"},
}

const nodeFetch = `for (const url of process.argv.slice(2)) {
	const response = await fetch(url);
	process.stdout.write(await response.text());
}
`

const javaFetch = `import java.io.FileInputStream;
import java.net.URI;
import java.net.http.*;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import javax.net.ssl.*;

public class Fetch {
	public static void main(String[] urls) throws Exception {
		var roots = KeyStore.getInstance(KeyStore.getDefaultType());
		roots.load(null, null);
		var pem = new FileInputStream("/test/ca.pem");
		roots.setCertificateEntry("test", CertificateFactory.getInstance("X.509").generateCertificate(pem));
		var trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
		trust.init(roots);
		var tls = SSLContext.getInstance("TLS");
		tls.init(new KeyManager[0], trust.getTrustManagers(), null);

		var client = HttpClient.newBuilder().sslContext(tls).build();
		for (var url : urls) {
			var response = client.send(HttpRequest.newBuilder(URI.create(url)).build(), HttpResponse.BodyHandlers.ofString());
			System.out.print(response.version() + " " + response.body());
		}
	}
}
`

const aptConf = `Dir::Etc "/clients";
Dir::State "/tmp/apt";
Dir::State::status "/dev/null";
Dir::Cache "/tmp/apt";
APT::Sandbox::User "root";
APT::Update::Error-Mode "any";
Acquire::Retries "0";
`

// hasProgram reports whether a container with the host's /usr can run a program.
func hasProgram(name string) bool {
	_, err := os.Stat("/usr/bin/" + name)
	return err == nil
}

// withHeavyClients publishes packages for npm and apt, and gives a container what those two, Node and Java need.
func (inet *fakeInternet) withHeavyClients(t *testing.T) oci.SpecOpts {
	if underEmulation {
		return oci.Compose()
	}
	dir := t.TempDir()
	opts := []oci.SpecOpts{bind(dir, "/clients", "ro"), oci.WithEnv([]string{"NODE_EXTRA_CA_CERTS=/test/ca.pem"})}

	writeFile(t, dir+"/fetch.mjs", nodeFetch)
	inet.publishNpmPackage(t)
	if hasProgram("apt-get") {
		writeFile(t, dir+"/apt.conf", aptConf)
		writeFile(t, dir+"/sources.list", "deb [trusted=yes] http://site.test/apt ./\n")
		inet.publishDebs(t)
	}
	if hasProgram("javac") {
		// Debian reaches the JDK, and the JDK its settings, through symlinks into /etc.
		jdk := filepath.Dir(must(filepath.EvalSymlinks("/usr/bin/javac")))
		shell(t, jdk+"/javac -J-XX:TieredStopAtLevel=1 "+writeFile(t, dir+"/Fetch.java", javaFetch))
		opts = append(opts, oci.WithEnv([]string{"JAVA=" + jdk + "/java"}))
		for _, settings := range glob("/etc/java*") {
			opts = append(opts, bind(settings, settings, "ro"))
		}
	}
	return oci.Compose(opts...)
}

func (inet *fakeInternet) publishNpmPackage(t *testing.T) {
	source := t.TempDir()
	writeFile(t, source+"/package/package.json", `{"name": "tool", "version": "1.0.0"}`)
	writeFile(t, source+"/package/README", "installed\n")
	shell(t, "tar -C "+source+" -czf "+inet.files+"/tool-1.0.0.tgz package")
	writeFile(t, inet.files+"/npm/tool", `{"name": "tool", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {
		"name": "tool", "version": "1.0.0", "dist": {"tarball": "https://files.wild.test/tool-1.0.0.tgz"}}}}`)
}

// publishDebs makes a flat repository with three packages, which apt asks for in one pipeline.
func (inet *fakeInternet) publishDebs(t *testing.T) {
	shell(t, "source="+t.TempDir()+"; mkdir -m 755 $source/DEBIAN "+inet.files+"/apt; cd "+inet.files+`/apt
		for name in one two three; do
			printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n' $name |
				tee $source/DEBIAN/control >>Packages
			dpkg-deb -Zgzip --build $source $name.deb
			printf 'Filename: %s\nSize: %s\nSHA256: %.64s\n\n' $name.deb $(wc -c <$name.deb) "$(sha256sum $name.deb)" >>Packages
		done`)
}
