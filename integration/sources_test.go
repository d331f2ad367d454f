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
	return filepath.Dir(writeFile(t, filepath.Join(parent, name, "layer"), "layer\n"))
}

// writableOverlay returns the options of an overlay whose upper and work directories are new ones in parent.
func writableOverlay(t testing.TB, lower, parent string) string {
	return fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", lower, layerDir(t, parent, newID()),
		layerDir(t, parent, newID()))
}

func overlayOn(t testing.TB, target, options string) string {
	mountForTest(t, "overlay", target, "overlay", 0, options)
	return target
}

// onTmpfs returns a directory that can hold an overlay's upper layer, whatever the temporary directory is on.
func onTmpfs(t testing.TB) string {
	dir := t.TempDir()
	mountForTest(t, "tmpfs", dir, "tmpfs", 0, "")
	return dir
}

// unpackedImage returns a directory that can be a container's root.
func unpackedImage(t testing.TB) string {
	spec := specs.Spec{}
	require.NoError(t, busyboxRoot(t, nil)(t.Context(), nil, nil, &spec))
	return spec.Root.Path
}

// createOnRoot creates a task whose root is a mount that the client names, in place of a snapshot.
func (h *host) createOnRoot(root mount.Mount, script string, opts ...oci.SpecOpts) (*container, error) {
	id := newID()
	meta, err := h.client.NewContainer(h.ctx, id,
		containerd.WithRuntime(runtimeName, &runtimeoptions.Options{ConfigPath: h.policy}),
		containerd.WithNewSpec(oci.WithProcessArgs("/bin/sh", "-c", script), oci.WithCgroup(cgroupRoot+"/"+id),
			oci.Compose(opts...)))
	require.NoError(h, err)
	c := &container{process: process{host: h}, meta: meta}
	h.Cleanup(c.remove)
	c.task, err = meta.NewTask(h.ctx, c.ioCreator(nil), containerd.WithRootFS([]mount.Mount{root}))
	c.Process = c.task
	return c, err
}

func TestAnOverlayIsJudgedByItsLayers(t *testing.T) {
	dir, image := onTmpfs(t), unpackedImage(t)
	secret := layerDir(t, dir, "home/.ssh")
	plain := layerDir(t, dir, "plain")
	other := layerDir(t, dir, "a:b, c")
	writeFile(t, secret+"/key", "canary\n")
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
	for _, options := range []string{
		"lowerdir+=" + plain + ",lowerdir+=" + secret, "metacopy=on,lowerdir=" + plain + "::" + secret,
	} {
		target := layerDir(t, dir, newID())
		if err := unix.Mount("overlay", target, "overlay", 0, options); err != nil {
			t.Logf("this kernel cannot mount %s: %v", options, err)
			continue
		}
		refused[options] = target
	}
	ordinary := overlay(writableOverlay(t, link(plain)+":"+strings.NewReplacer(":", `\:`, ",", `\,`).Replace(other), dir))
	roots := map[string]string{
		"ordinary": writableOverlay(t, image, dir),
		"secret":   writableOverlay(t, image+":"+secret, dir),
	}
	secretRoot := overlay(writableOverlay(t, image+":"+secret, dir))

	onEachBackend(t, "", func(t *testing.T, h *host) {
		for name, source := range refused {
			assert.ErrorContains(t, h.newContainer(newID(), "true", bind(source, "/data")).create(nil),
				"[mount.protected]", name)
		}
		assert.Contains(t, h.requireCreateRefused("rootfs.protected", oci.WithRootFSPath(secretRoot)),
			"has the layer "+secret)

		withRoot := func(m mount.Mount) (*container, error) {
			return h.createOnRoot(m, "cat /data/layer", bind(ordinary, "/data"))
		}
		_, err := withRoot(mount.Mount{Type: "overlay", Source: "overlay", Options: strings.Split(roots["secret"], ",")})
		h.requireRefused("rootfs.protected", err)
		_, err = withRoot(mount.Mount{Type: "bind", Source: secret, Options: []string{"rbind"}})
		h.requireRefused("rootfs.protected", err)
		c, err := withRoot(mount.Mount{Type: "overlay", Source: "overlay", Options: strings.Split(roots["ordinary"], ",")})
		require.NoError(t, err)
		require.NoError(t, c.Start(h.ctx))
		assert.Equal(t, result{stdout: "layer\n"}, c.finish())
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
	mountForTest(t, unpackedImage(t), image, "", unix.MS_BIND, "")
	rootWith := func(last string) mount.Mount {
		options := writableOverlay(t, strings.Join(append([]string{image, last}, layers...), ":"), dir)
		return mount.Mount{Type: "overlay", Source: "overlay", Options: strings.Split(options, ",")}
	}
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", "")
	_, err := h.createOnRoot(rootWith(layerDir(t, filepath.Dir(image), ".ssh")), "true")
	h.requireRefused("rootfs.protected", err)
	_, err = h.createOnRoot(rootWith(layerDir(t, filepath.Dir(image), "plain")), "true")
	require.NoError(t, err)

	got := h.withProfile("runc", "mounts.allow = []").ctrRun(newID(), "echo ran", "--rm", "--snapshotter", "native")
	assert.Equal(t, result{stdout: "ran\n"}, got)
}

func TestAVolumesLayersAreHeldToMountsAllow(t *testing.T) {
	dir := onTmpfs(t)
	work := layerDir(t, dir, "work")
	docker := filepath.Join(dir, "docker")
	image := docker + "/overlay2/b/diff"
	mountForTest(t, unpackedImage(t), image, "", unix.MS_BIND, "")
	root := oci.WithRootFSPath(overlayOn(t, docker+"/overlay2/a/merged", writableOverlay(t, image, docker+"/overlay2")))
	volume := func(lower string) oci.SpecOpts {
		return bind(overlayOn(t, filepath.Join(docker, "volumes", newID(), "_data"), writableOverlay(t, lower, work)),
			"/data")
	}
	listed := volume(layerDir(t, work, "project"))
	unlisted := volume(layerDir(t, dir, "other"))
	secret := volume(canaryDirectory(t))
	onEachBackendIn(t, "moby", fmt.Sprintf("mounts.allow = [%q]", work), func(t *testing.T, h *host) {
		trait := annotate("io.bulkhead.traits", "tool-authority")
		assert.Contains(t, h.requireCreateRefused("mount.allow", root, unlisted), "has the layer "+dir+"/other")
		h.requireCreateRefused("floor.mounts", root, unlisted, trait)
		h.requireCreateRefused("mount.protected", root, secret)
		assert.Equal(t, result{stdout: "layer\n"}, h.run("cat /data/layer", root, listed))
	})
}

func TestDockersOverlayVolumeIsJudgedByItsLayers(t *testing.T) {
	needClients(t)
	notUnderEmulation(t, sameOnEveryHost)
	d, docker := startDocker(t)
	onBackends(t, func(t *testing.T, backend string) {
		work := onTmpfs(t)
		cli := &client{
			newHost(t, d, "moby").withProfile(backend, fmt.Sprintf("mounts.allow = [%q]", work)).installPolicy(), t, docker,
		}
		volume := func(lower string) string {
			name := newID()
			cli.do("volume", "create", "-o", "type=overlay", "-o", "device=overlay", "-o",
				"o="+writableOverlay(t, lower, work), name)
			t.Cleanup(func() { cli.do("volume", "rm", name) })
			return name + ":/data"
		}
		assert.Equal(t, "layer\n", cli.runOnce("cat /data/layer", "-v", volume(layerDir(t, work, "project"))))
		assert.Contains(t, cli.try(nil, runArgs("cat /data/file", "--rm", "-v", volume(canaryDirectory(t)))...).stderr,
			"[mount.protected]")
	})
}

func TestAnAnnotationOrANameMakesNoFileAClientsOwn(t *testing.T) {
	// inStore binds a volume of the nerdctl store that the annotation names.
	inStore := func(id, store string) oci.SpecOpts {
		return oci.Compose(annotate("nerdctl/state-dir", layerDir(t, store, "containers/default/"+id)),
			bind(layerDir(t, store, "volumes/default/v/_data"), "/data"))
	}
	onEachBackend(t, "mounts.allow = []", func(t *testing.T, h *host) {
		for store, check := range map[string]string{
			canaryDirectory(t):        "mount.protected",
			t.TempDir() + "/1935db59": "mount.allow",
		} {
			id := newID()
			assert.ErrorContains(t, h.newContainer(id, "true", inStore(id, store)).create(nil), "["+check+"]")
		}
		h.requireCreateRefused("mount.protected",
			bind(writeFile(t, canaryDirectory(t)+"/tini", "canary"), "/sbin/tini", "ro"))
		id := newID()
		assert.Equal(t, result{stdout: "layer\n"},
			h.newContainer(id, "cat /data/layer", inStore(id, "/var/lib/nerdctl/1935db59")).start(nil).finish())
	})
}

func TestALogIsJudgedAsAWritableMount(t *testing.T) {
	work := t.TempDir()
	other := t.TempDir()
	home := t.TempDir()
	passwd := readFile("/etc/passwd")
	writeFile(t, "/etc/passwd", passwd+"dev:x:4321:4321::"+home+":/bin/sh\n")
	defer writeFile(t, "/etc/passwd", passwd)
	canary := canaryDirectory(t) + "/file"
	fifo := canaryDirectory(t) + "/fifo"
	require.NoError(t, os.Link(canary, work+"/linked"))
	require.NoError(t, unix.Mkfifo(fifo, 0o600))
	require.NoError(t, unix.Mkfifo(other+"/fifo", 0o600))
	logTo := func(uri string) cio.Creator { return cio.LogURI(must(url.Parse(uri))) }

	onEachBackend(t, fmt.Sprintf("mounts.allow = [%q, %q]", work, home), func(t *testing.T, h *host) {
		c := h.newContainer(newID(), runForever).start(cio.LogFile(work + "/" + h.backend))
		eventually(t, "the log", func() bool { return readFile(work+"/"+h.backend) == "ready\n" })
		for _, uri := range []string{
			"file://" + other + "/log", "file://" + home + "/.profile",
			"file://" + home + "/.config/systemd/user/a.service",
			"file://" + work + "/linked", fifo, "fifo://" + other + "/fifo",
		} {
			assert.ErrorContains(t, h.newContainer(newID(), "echo out").create(logTo(uri)), "[log.uri]", uri)
			_, err := c.task.Exec(h.ctx, newID(), must(c.meta.Spec(h.ctx)).Process, logTo(uri))
			assert.ErrorContains(t, err, "[log.uri]", uri)
		}
		trait := annotate("io.bulkhead.traits", "tool-authority")
		h.requireRefused("floor.mounts", h.newContainer(newID(), "true", trait).create(cio.LogFile(other+"/log")))
		assert.NoFileExists(t, other+"/log")
		assert.Empty(t, must(os.ReadDir(home)))
	})
}

func TestTheResolvConfThatBulkheadMountsIsBounded(t *testing.T) {
	const (
		edits = "echo 'search edited.test' >>/etc/resolv.conf; grep -c edited /etc/resolv.conf; "
		fills = "dd if=/dev/zero of=/etc/resolv.conf bs=1M count=40 2>/dev/null || echo full"
	)
	onEachBackend(t, "network.egress = 'public'", func(t *testing.T, h *host) {
		if h.backend == "external" {
			t.Skip("another shim has no egress rules")
		}
		clients := writeFile(t, t.TempDir()+"/resolv.conf", "nameserver 192.0.2.53\n")
		assert.Equal(t, "1\nfull\n", h.run(edits+fills).stdout)
		assert.Equal(t, "1\nfull\n", h.run(edits+fills, bind(clients, "/etc/resolv.conf")).stdout)
		assert.Contains(t, h.run(edits, oci.WithRootFSReadonly()).stderr, "Read-only")
		assert.Contains(t, h.run(edits, oci.WithRootFSReadonly(), bind(clients, "/etc/resolv.conf")).stderr, "Read-only")
	})
}

func TestAnOverlayThatHidesItsLayersNameIsRefused(t *testing.T) {
	needBackend(t, "runc") // Admission is the same on every backend.
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", "")
	dir := t.TempDir()
	shell(t, fmt.Sprintf(`cd %s; mkdir -p merged upper/link work; ln -s %s merged/link
		mount -t overlay -o lowerdir=$PWD/merged/link,upperdir=$PWD/upper,workdir=$PWD/work overlay merged`, dir,
		canaryDirectory(t)))
	defer shell(t, "umount "+dir+"/merged")
	assert.Contains(t, h.requireCreateRefused("mount.protected", bind(dir+"/merged", "/data")), "mounted over that layer")
}
