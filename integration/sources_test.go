package integration

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// layerDir returns a new directory in parent, with one file in it.
func layerDir(t testing.TB, parent, name string) string {
	return filepath.Dir(write(t, filepath.Join(parent, name, "layer"), "layer\n"))
}

// writableOverlay returns the options of an overlay whose upper and work directories are new ones in parent.
func writableOverlay(t testing.TB, lower, parent string) string {
	return fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", lower, layerDir(t, parent, newID()), layerDir(t, parent, newID()))
}

func overlayOn(t testing.TB, target, options string) string {
	mountFor(t, "overlay", target, "overlay", 0, options)
	return target
}

// onTmpfs returns a directory that can hold an overlay's upper layer, whatever the temporary directory is on.
func onTmpfs(t testing.TB) string {
	dir := t.TempDir()
	mountFor(t, "tmpfs", dir, "tmpfs", 0, "")
	return dir
}

// unpackedImage returns a directory that can be a container's root.
func unpackedImage(t testing.TB) string {
	spec := specs.Spec{}
	require.NoError(t, rootFolder(t, nil)(t.Context(), nil, nil, &spec))
	return spec.Root.Path
}

// createOnRoot creates a task whose root is a mount that the client names, in place of a snapshot.
func (n *node) createOnRoot(root mount.Mount, script string, opts ...oci.SpecOpts) (*box, error) {
	id := newID()
	c, err := n.client.NewContainer(n.ctx, id, containerd.WithRuntime(runtimeName, &runtimeoptions.Options{ConfigPath: n.policy}),
		containerd.WithNewSpec(oci.WithProcessArgs("/bin/sh", "-c", script), oci.WithCgroup(cgroupRoot+"/"+id), oci.Compose(opts...)))
	require.NoError(n, err)
	b := &box{proc: proc{n: n}, container: c}
	n.Cleanup(b.remove)
	b.task, err = c.NewTask(n.ctx, b.streams(nil), containerd.WithRootFS([]mount.Mount{root}))
	b.Process = b.task
	return b, err
}

func TestAnOverlayIsJudgedByItsLayers(t *testing.T) {
	dir, image := onTmpfs(t), unpackedImage(t)
	secret, plain, other := layerDir(t, dir, "home/.ssh"), layerDir(t, dir, "plain"), layerDir(t, dir, "a:b, c")
	write(t, secret+"/key", "canary\n")
	overlay := func(options string) string { return overlayOn(t, filepath.Join(dir, newID(), "merged"), options) }
	link := func(target string) string {
		name := filepath.Join(dir, newID())
		require.NoError(t, os.Symlink(target, name))
		return name
	}
	lower := overlay("lowerdir=" + plain + ":" + secret)
	moved := link(secret)
	refused := map[string]string{
		"a lower layer":       lower,
		"an upper layer":      overlay(writableOverlay(t, plain, secret)),
		"an escaped name":     overlay("lowerdir=" + plain + ":" + strings.Replace(secret, ".ssh", `.s\sh`, 1)),
		"a symlink":           overlay("lowerdir=" + plain + ":" + link(secret)),
		"a symlink, moved":    overlay("lowerdir=" + plain + ":" + moved),
		"a nested overlay":    overlay("lowerdir=" + plain + ":" + lower),
		"a submount":          filepath.Dir(lower),
		"a file in it":        lower + "/key",
		"the upper of /etc":   filepath.Join(os.TempDir(), "../etc/upper"),
		"a layer that's gone": overlay("lowerdir=" + plain + ":" + layerDir(t, dir, "gone")),
	}
	require.NoError(t, os.Rename(dir+"/gone", dir+"/renamed"))
	require.NoError(t, os.Remove(moved))
	layerDir(t, moved, "")
	t.Run("mount by a relative name", func(inner *testing.T) {
		inner.Chdir(dir)
		refused["a relative name"] = overlay("lowerdir=plain:home/.ssh")
	})
	// Older kernels lack these options.
	for _, options := range []string{"lowerdir+=" + plain + ",lowerdir+=" + secret, "metacopy=on,lowerdir=" + plain + "::" + secret} {
		target := layerDir(t, dir, newID())
		if err := unix.Mount("overlay", target, "overlay", 0, options); err != nil {
			t.Logf("this kernel cannot mount %s: %v", options, err)
			continue
		}
		refused[options] = target
	}
	ordinary := overlay(writableOverlay(t, link(plain)+":"+strings.NewReplacer(":", `\:`, ",", `\,`).Replace(other), dir))
	roots := map[string]string{"ordinary": writableOverlay(t, image, dir), "secret": writableOverlay(t, image+":"+secret, dir)}
	secretRoot := overlay(writableOverlay(t, image+":"+secret, dir))

	onEachBackend(t, "", func(t *testing.T, n *node) {
		for name, source := range refused {
			assert.ErrorContains(t, n.define(newID(), "true", bind(source, "/data")).create(nil), "[mount.protected]", name)
		}
		assert.Contains(t, n.refusal("rootfs.protected", oci.WithRootFSPath(secretRoot)), "has the layer "+secret)

		withRoot := func(m mount.Mount) (*box, error) {
			return n.createOnRoot(m, "cat /data/layer", bind(ordinary, "/data"))
		}
		_, err := withRoot(mount.Mount{Type: "overlay", Source: "overlay", Options: strings.Split(roots["secret"], ",")})
		n.requireRefused("rootfs.protected", err)
		_, err = withRoot(mount.Mount{Type: "bind", Source: secret, Options: []string{"rbind"}})
		n.requireRefused("rootfs.protected", err)
		b, err := withRoot(mount.Mount{Type: "overlay", Source: "overlay", Options: strings.Split(roots["ordinary"], ",")})
		require.NoError(t, err)
		require.NoError(t, b.Start(n.ctx))
		assert.Equal(t, result{stdout: "layer\n"}, b.finish())
	})
}

func TestRootsThatContainerdShortensOrBindsAreJudgedWhole(t *testing.T) {
	dir := onTmpfs(t)
	// These names fill more than a page, so the mount table gets relative ones.
	var layers []string
	for i := range 60 {
		layers = append(layers, layerDir(t, dir, fmt.Sprint(strings.Repeat("long", 20), "/", i)))
	}
	image := filepath.Join(filepath.Dir(layers[0]), "image")
	mountFor(t, unpackedImage(t), image, "", unix.MS_BIND, "")
	rootWith := func(last string) mount.Mount {
		options := writableOverlay(t, strings.Join(append([]string{image, last}, layers...), ":"), dir)
		return mount.Mount{Type: "overlay", Source: "overlay", Options: strings.Split(options, ",")}
	}
	n := newNode(t, sharedDaemon(t), "default").withProfile("runc", "")
	_, err := n.createOnRoot(rootWith(layerDir(t, filepath.Dir(image), ".ssh")), "true")
	n.requireRefused("rootfs.protected", err)
	_, err = n.createOnRoot(rootWith(layerDir(t, filepath.Dir(image), "plain")), "true")
	require.NoError(t, err)

	got := n.withProfile("runc", "mounts.allow = []").ctrRun(newID(), "echo ran", "--rm", "--snapshotter", "native")
	assert.Equal(t, result{stdout: "ran\n"}, got)
}

func TestAVolumesLayersAreHeldToMountsAllow(t *testing.T) {
	dir := onTmpfs(t)
	work, docker := layerDir(t, dir, "work"), filepath.Join(dir, "docker")
	image := docker + "/overlay2/b/diff"
	mountFor(t, unpackedImage(t), image, "", unix.MS_BIND, "")
	root := oci.WithRootFSPath(overlayOn(t, docker+"/overlay2/a/merged", writableOverlay(t, image, docker+"/overlay2")))
	volume := func(lower string) oci.SpecOpts {
		return bind(overlayOn(t, filepath.Join(docker, "volumes", newID(), "_data"), writableOverlay(t, lower, work)), "/data")
	}
	listed, unlisted, secret := volume(layerDir(t, work, "project")), volume(layerDir(t, dir, "other")), volume(canaryFolder(t))
	inNamespace(t, "moby", fmt.Sprintf("mounts.allow = [%q]", work), func(t *testing.T, n *node) {
		trait := annotate("io.bulkhead.traits", "tool-authority")
		assert.Contains(t, n.refusal("mount.allow", root, unlisted), "has the layer "+dir+"/other")
		n.refusal("floor.mounts", root, unlisted, trait)
		n.refusal("mount.protected", root, secret)
		assert.Equal(t, result{stdout: "layer\n"}, n.run("cat /data/layer", root, listed))
	})
}

func TestDockersOverlayVolumeIsJudgedByItsLayers(t *testing.T) {
	needClients(t)
	d := ownDaemon(t, &daemon{program: "containerd"})
	write(t, "/etc/docker/daemon.json", read("../contrib/docker/daemon.json"))
	background(t, "dockerd", "--containerd", d.socket(), "--userland-proxy=false", "--cgroup-parent", cgroupRoot, "--exec-opt", "native.cgroupdriver=cgroupfs")
	docker := []string{"docker", "--config", t.TempDir()}
	eventually(t, "dockerd", func() bool {
		return command(nil, docker[0], append(docker[1:], "load", "-i", imageArchive)...).code == 0
	})
	onBackends(t, func(t *testing.T, backend string) {
		work := onTmpfs(t)
		c := &client{newNode(t, d, "moby").withProfile(backend, fmt.Sprintf("mounts.allow = [%q]", work)).asNodePolicy(), t, docker}
		volume := func(lower string) string {
			name := newID()
			c.do("volume", "create", "-o", "type=overlay", "-o", "device=overlay", "-o", "o="+writableOverlay(t, lower, work), name)
			t.Cleanup(func() { c.do("volume", "rm", name) })
			return name + ":/data"
		}
		assert.Equal(t, "layer\n", c.once("cat /data/layer", "-v", volume(layerDir(t, work, "project"))))
		assert.Contains(t, c.try(nil, runArgs("cat /data/file", "--rm", "-v", volume(canaryFolder(t)))...).stderr, "[mount.protected]")
	})
}

func TestAnAnnotationOrANameMakesNoFileAClientsOwn(t *testing.T) {
	// inStore binds a volume of the nerdctl store that the annotation names.
	inStore := func(id, store string) oci.SpecOpts {
		return oci.Compose(annotate("nerdctl/state-dir", layerDir(t, store, "containers/default/"+id)),
			bind(layerDir(t, store, "volumes/default/v/_data"), "/data"))
	}
	onEachBackend(t, "mounts.allow = []", func(t *testing.T, n *node) {
		for store, check := range map[string]string{canaryFolder(t): "mount.protected", t.TempDir() + "/1935db59": "mount.allow"} {
			id := newID()
			assert.ErrorContains(t, n.define(id, "true", inStore(id, store)).create(nil), "["+check+"]")
		}
		n.refusal("mount.protected", bind(write(t, canaryFolder(t)+"/tini", "canary"), "/sbin/tini", "ro"))
		id := newID()
		assert.Equal(t, result{stdout: "layer\n"}, n.define(id, "cat /data/layer", inStore(id, "/var/lib/nerdctl/1935db59")).start(nil).finish())
	})
}

func TestALogIsJudgedAsAWritableMount(t *testing.T) {
	work, other, home := t.TempDir(), t.TempDir(), t.TempDir()
	passwd := read("/etc/passwd")
	write(t, "/etc/passwd", passwd+"dev:x:4321:4321::"+home+":/bin/sh\n")
	defer write(t, "/etc/passwd", passwd)
	canary, fifo := canaryFolder(t)+"/file", canaryFolder(t)+"/fifo"
	require.NoError(t, os.Link(canary, work+"/linked"))
	require.NoError(t, unix.Mkfifo(fifo, 0o600))
	require.NoError(t, unix.Mkfifo(other+"/fifo", 0o600))
	logTo := func(uri string) cio.Creator { return cio.LogURI(must(url.Parse(uri))) }

	onEachBackend(t, fmt.Sprintf("mounts.allow = [%q, %q]", work, home), func(t *testing.T, n *node) {
		b := n.define(newID(), forever).start(cio.LogFile(work + "/" + n.backend))
		eventually(t, "the log", func() bool { return read(work+"/"+n.backend) == "ready\n" })
		for _, uri := range []string{
			"file://" + other + "/log", "file://" + home + "/.profile", "file://" + home + "/.config/systemd/user/a.service",
			"file://" + work + "/linked", fifo, "fifo://" + other + "/fifo",
		} {
			assert.ErrorContains(t, n.define(newID(), "echo out").create(logTo(uri)), "[log.uri]", uri)
			_, err := b.task.Exec(n.ctx, newID(), must(b.container.Spec(n.ctx)).Process, logTo(uri))
			assert.ErrorContains(t, err, "[log.uri]", uri)
		}
		trait := annotate("io.bulkhead.traits", "tool-authority")
		n.requireRefused("floor.mounts", n.define(newID(), "true", trait).create(cio.LogFile(other+"/log")))
		assert.NoFileExists(t, other+"/log")
		assert.Empty(t, must(os.ReadDir(home)))
	})
}

func TestTheResolvConfThatBulkheadMountsIsBounded(t *testing.T) {
	const (
		edits = "echo 'search edited.test' >>/etc/resolv.conf; grep -c edited /etc/resolv.conf; "
		fills = "dd if=/dev/zero of=/etc/resolv.conf bs=1M count=40 2>/dev/null || echo full"
	)
	onEachBackend(t, "network.egress = 'public'", func(t *testing.T, n *node) {
		if n.backend == "external" {
			t.Skip("another shim has no egress rules")
		}
		clients := write(t, t.TempDir()+"/resolv.conf", "nameserver 192.0.2.53\n")
		assert.Equal(t, "1\nfull\n", n.run(edits+fills).stdout)
		assert.Equal(t, "1\nfull\n", n.run(edits+fills, bind(clients, "/etc/resolv.conf")).stdout)
		assert.Contains(t, n.run(edits, oci.WithRootFSReadonly()).stderr, "Read-only")
		assert.Contains(t, n.run(edits, oci.WithRootFSReadonly(), bind(clients, "/etc/resolv.conf")).stderr, "Read-only")
	})
}

func TestAnOverlayThatHidesItsLayersNameIsRefused(t *testing.T) {
	needBackend(t, "runc") // admission is the same for all
	n := newNode(t, sharedDaemon(t), "default").withProfile("runc", "")
	dir := t.TempDir()
	shell(t, fmt.Sprintf(`cd %s; mkdir -p merged upper/link work; ln -s %s merged/link
		mount -t overlay -o lowerdir=$PWD/merged/link,upperdir=$PWD/upper,workdir=$PWD/work overlay merged`, dir, canaryFolder(t)))
	defer shell(t, "umount "+dir+"/merged")
	assert.Contains(t, n.refusal("mount.protected", bind(dir+"/merged", "/data")), "mounted over that layer")
}
