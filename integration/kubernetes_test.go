package integration

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (cli *client) apply(manifest string) {
	cli.t.Helper()
	got := cli.try(strings.NewReader(manifest), "apply", "--validate=false", "-f", "-")
	require.Zero(cli.t, got.code, got.stderr)
}

// pod creates a pod from the rest of its spec, in which IMAGE is the test image.
func (cli *client) pod(annotations, spec string) string {
	return cli.podWithRestartPolicy("Never", annotations, spec)
}

func (cli *client) podWithRestartPolicy(restartPolicy, annotations, spec string) string {
	name := newID()
	cli.apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s, annotations: {%s}},
  spec: {nodeName: node, runtimeClassName: %s, restartPolicy: %s, dnsPolicy: Default,
    terminationGracePeriodSeconds: 100, %s}}`,
		name, annotations, cli.backend, restartPolicy, strings.ReplaceAll(spec, "IMAGE", "image: example.test/box:1")))
	cli.t.Cleanup(func() {
		if cli.t.Failed() {
			cli.t.Log(cli.try(nil, "describe", "pod", name).stdout)
		}
		cli.do("delete", "pod", "--ignore-not-found", name)
	})
	return name
}

// shellContainer returns the fields of a container that runs a script. Kubernetes would expand an unescaped $.
func shellContainer(script string) string {
	return fmt.Sprintf("IMAGE, command: [sh, -c, %q]", strings.ReplaceAll(script, "$", "$$"))
}

func (cli *client) awaitStatus(pod, path, want string) {
	cli.t.Helper()
	eventuallyWithin(cli.t, waitTimeout*time.Duration(scaled(1, 5)), path+" to be "+want, func() bool {
		return cli.do("get", "pod", pod, "-o", "jsonpath={.status."+path+"}") == want
	})
}

// podStories are the rows of Kubernetes in docs/support.md.
var podStories = []struct {
	name string
	run  func(t *testing.T, cli *client)
}{
	{"init containers, sidecars, emptyDir and logs", func(t *testing.T, cli *client) {
		const shared = ", volumeMounts: [{name: shared, mountPath: /shared}]"
		pod := cli.pod("", `volumes: [{name: shared, emptyDir: {}}], initContainers: [
			{name: first, `+shellContainer("echo prepared >/shared/index.html")+shared+`},
			{name: sidecar, restartPolicy: Always,
				startupProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 600},
				`+shellContainer("httpd -p 8080 -h /shared; "+stoppable)+shared+`}],
			containers: [{name: app, `+shellContainer("wget -qO- http://127.0.0.1:8080/")+`}]`)
		cli.awaitStatus(pod, "phase", "Succeeded")
		assert.Equal(t, "prepared\n", cli.do("logs", pod, "-c", "app"))
		assert.Contains(t, readFile(cli.auditLog), `"profile":"`+cli.backend+`","backend":"`+cli.backend)
	}},
	{"a socket in an emptyDir across a restart", socketAcrossARestart},
	{"subPath and fsGroup of an emptyDir", subPathAndFSGroup},
	{"a persistent volume's subPath .ssh", subPathOfAPersistentVolume},
	{"the size limits of an emptyDir", emptyDirSizeLimits},
	{"probes, exec and port-forward, under egress rules", func(t *testing.T, cli *client) {
		pod := cli.pod("io.bulkhead.egress: public",
			`containers: [{name: app, `+
				shellContainer("mkdir /in; echo local >/in/index.html; httpd -p 127.0.0.1:9090 -h /in; "+webServer)+`,
			startupProbe: {exec: {command: [test, -e, /www/index.html]},
				periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 600},
			readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 60}}]`)
		cli.awaitStatus(pod, "containerStatuses[0].ready", "true")
		got := cli.try(strings.NewReader("in\n"), "exec", "-i", pod, "--", "sh", "-c",
			"cat; wget http://10.210.0.1:10250/ 2>&1 | grep -o refused; exit 3")
		assert.Equal(t, "in\nrefused\n", got.stdout)
		assert.Equal(t, 3, got.code)
		runInBackground(t, cli.command[0], append(cli.command[1:5:5], "port-forward", pod, "19090:9090")...)
		eventually(t, "the forwarded port", func() bool { return httpGet("http://127.0.0.1:19090/") == "local\n" })
	}},
	{"ConfigMaps and Secrets that update, and subPath", func(_ *testing.T, cli *client) {
		name := newID()
		set := func(value string) {
			cli.apply(fmt.Sprintf("{apiVersion: v1, kind: ConfigMap, metadata: {name: %s}, data: {key: %s}}", name, value))
			cli.apply(fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: %s}, stringData: {key: %s}}",
				name, value))
		}
		set("old")
		pod := cli.pod("",
			`volumes: [{name: config, configMap: {name: `+name+`}}, {name: secret, secret: {secretName: `+name+`}}],
			containers: [{name: app, `+
				shellContainer("trap exit TERM; while :; do echo $(cat /config/key /secret/key /one); sleep 1; done")+`,
			volumeMounts: [{name: config, mountPath: /config}, {name: secret, mountPath: /secret},
				{name: config, mountPath: /one, subPath: key}]}]`)
		cli.awaitStatus(pod, "phase", "Running")
		cli.awaitLog(pod, "oldoldold")
		set("new")
		cli.awaitLog(pod, "newnewold")
	}},
	{"a Secret behind a placeholder", secretThroughKubernetes},
	{"audit by name, after deletion", auditByNameThroughKubernetes},
	{"resource limits", func(_ *testing.T, cli *client) {
		pod := cli.pod("", `containers: [{name: app, resources: {limits: {memory: 128Mi, cpu: 1}}, `+
			shellContainer("sleep 1; exec dd if=/dev/zero of=/dev/null bs=600M count=1")+`}]`)
		cli.awaitStatus(pod, "containerStatuses[0].state.terminated.reason", "OOMKilled")
	}},
	{"statistics", func(t *testing.T, cli *client) {
		pod := cli.pod("", `containers: [{name: app, `+shellContainer(stoppable)+`}]`)
		cli.awaitStatus(pod, "phase", "Running")
		inUse := regexp.MustCompile(`container_memory_working_set_bytes\{container="app",.*pod="` + pod + `"\} [1-9]`)
		eventually(t, "the kubelet to report the container's memory", func() bool {
			return inUse.MatchString(cli.do("get", "--raw", "/api/v1/nodes/node/proxy/metrics/resource"))
		})
		assert.Contains(t, cli.do("get", "--raw", "/api/v1/nodes/node/proxy/stats/summary"), `"`+pod+`"`)
	}},
	{"hostUsers false", func(t *testing.T, cli *client) {
		pod := cli.pod("",
			`hostUsers: false, volumes: [{name: work, emptyDir: {}}],
			containers: [{name: app, volumeMounts: [{name: work, mountPath: /work}],
				`+shellContainer("touch /work/file /file && id -u")+`}]`)
		if cli.backend == "firecracker" {
			eventually(t, "the refusal", func() bool {
				return strings.Contains(cli.do("describe", "pod", pod), "does not map user IDs")
			})
			return
		}
		cli.awaitStatus(pod, "phase", "Succeeded")
		assert.Equal(t, "0\n", cli.do("logs", pod))
	}},
	{"graceful termination", func(t *testing.T, cli *client) {
		dir := t.TempDir()
		pod := cli.pod("",
			`volumes: [{name: out, hostPath: {path: `+dir+`}}],
			containers: [{name: app, volumeMounts: [{name: out, mountPath: /out}],
			lifecycle: {preStop: {exec: {command: [sh, -c, "echo hook >>/out/file"]}}}, `+
				shellContainer("trap 'sleep 1; echo term >>/out/file; exit' TERM; "+runForever)+`}]`)
		cli.awaitStatus(pod, "phase", "Running")
		cli.awaitLog(pod, "ready")
		cli.do("delete", "pod", pod)
		assert.Equal(t, "hook\nterm\n", readFile(dir+"/file"))
	}},
	{"refusal", func(t *testing.T, cli *client) {
		pod := cli.pod("",
			`volumes: [{name: etc, hostPath: {path: /etc}}],
			containers: [{name: app, volumeMounts: [{name: etc, mountPath: /host}], `+shellContainer("true")+`}]`)
		cli.awaitStatus(pod, "phase", "Failed")
		assert.Regexp(t,
			`Message: +failed to create containerd task: failed to create shim task: `+
				`bulkhead: refused \[mount.protected\]: .*/etc.*; `, cli.do("describe", "pod", pod))
	}},
}

func TestClientKubernetes(t *testing.T) {
	needKubernetes(t)
	builtInBackendsOnly(t)
	skipWithoutCondaTool(t, kubernetesBin+"kubelet")
	d := criDaemon(t, "")
	kubectl := startKubernetes(t, d.socket(), "--disable-admission-plugins=ServiceAccount").kubectl
	admin := &client{t: t, command: kubectl}
	admin.apply(readFile("../contrib/kubernetes/runtimeclasses.yaml"))
	onBackends(t, func(t *testing.T, backend string) {
		overhead := map[string]string{"runc": "0", "gvisor": "64Mi", "firecracker": "320Mi"}[backend]
		admin.apply(fmt.Sprintf(`{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: %s},
  handler: bulkhead-%[1]s, overhead: {podFixed: {memory: %q}}}`, backend, overhead))
		for _, story := range podStories {
			t.Run(story.name, func(t *testing.T) {
				h := newHost(t, d, "k8s.io")
				h.backend = backend
				story.run(t, &client{h, t, kubectl})
			})
		}
	})
	t.Run("an MCP server on v8", func(t *testing.T) { mcpThroughKubernetes(t, &client{newHost(t, d, "k8s.io"), t, kubectl}) })
}
