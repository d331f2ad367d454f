package integration

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/require"
)

func emulatedNode(b *testing.B) *node {
	if os.Getenv("TESTVM") == "" {
		b.Skip("make bench-vm runs it, in the emulated host")
	}
	return benchNode(b)
}

// BenchmarkVMGVisor is here because gVisor's own shim needs cgroup v2.
func BenchmarkVMGVisor(b *testing.B) {
	n, boxes := emulatedNode(b), map[string]*box{}
	names := []string{"stock-runsc", "gvisor-shim", "gvisor"}
	for _, name := range names {
		boxes[name] = n.on(name).define(newID(), "", program("true"))
	}
	takeTurns(b, boxes).show("NewTask to Delete, p50, ms", 50, names...)
}

// bareBoot returns a function that times Firecracker alone, booting the guest's kernel to an init that only prints.
func bareBoot(b *testing.B) func(samples) {
	dir := b.TempDir()
	write(b, dir+"/root/init", "#!/busybox sh\necho init is running\n")
	shell(b, "cd "+dir+"/root; chmod +x init; cp $(command -v busybox) .; find . | busybox cpio -o -H newc >../initrd")
	const arguments = "console=ttyS0 quiet reboot=k panic=-1 pci=off swiotlb=noforce cryptomgr.notests tsc=reliable no_timer_check transparent_hugepage=madvise i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd sysctl.vm.overcommit_memory=1"
	config := write(b, dir+"/config.json", fmt.Sprintf(`{"boot-source":{"kernel_image_path":%q,"initrd_path":%q,"boot_args":%q},"drives":[],"machine-config":{"vcpu_count":%d,"mem_size_mib":1216}}`,
		binDir+"/guest/vmlinux", dir+"/initrd", arguments, min(2, runtime.NumCPU())))
	return func(times samples) {
		cmd := exec.Command("firecracker", "--no-api", "--config-file", config)
		console := bufio.NewScanner(must(cmd.StdoutPipe()))
		times.time("bare boot", func() {
			require.NoError(b, cmd.Start())
			for !strings.Contains(console.Text(), "init is running") {
				require.True(b, console.Scan(), "the bare guest ended early")
			}
		})
		_, _ = cmd.Process.Kill(), cmd.Wait()
	}
}

func BenchmarkVMStart(b *testing.B) {
	n, bare := emulatedNode(b), bareBoot(b)
	restored := n.on("firecracker").define(newID(), "", program("true"))
	cold := new(*n).withProfile("firecracker", "[backends.firecracker]\nsnapshots = false").define(newID(), "", program("true"))
	restored.live() // this makes the snapshot
	logged := len(read(n.log()))
	times, answers := samples{}, samples{}
	for b.Loop() {
		for _, turn := range []func(){func() { bare(times) }, func() { times.time("cold", cold.live) }, func() { times.time("restored", restored.live) }} {
			time.Sleep(time.Second) // for the kernel to finish with the last VM
			turn()
		}
	}
	for _, m := range regexp.MustCompile(`agent answered" after=(\S+).* restored=(\w+)`).FindAllStringSubmatch(read(n.log())[logged:], -1) {
		answers.add(map[string]string{"true": "restored", "false": "cold"}[m[2]], must(time.ParseDuration(m[1])).Seconds()*1000)
	}
	times.show("A boot to init, and a whole life, ms", 50, "bare boot", "cold")
	times.show("NewTask to Delete, ms", 50, "cold", "restored")
	answers.show("Launch until the agent answers, ms", 50, "cold", "restored")
}

const (
	pythonWork = "import json, re, subprocess, pathlib, argparse"
	// packWork copies to $1 the node's git, what pythonWork needs of its Python, and a package of those files that is a git repository.
	packWork = `set -e; PATH=/usr/bin:/bin
python3 -I -S -c '` + pythonWork + `
import sys
for m in list(sys.modules.values()): print(getattr(m, "__file__", None) or "", getattr(m, "__cached__", None) or "")' | xargs sh -c 'cp -pL --parents "$@" "$0" 2>/dev/null; true' $1
cp -L /usr/bin/python3 /usr/bin/git $(ldd /usr/bin/python3 /usr/bin/git | grep -o '/[^ ]*\.so[^ ]*' | sort -u) $1; mv $1/ld-linux* $1/loader
cp -r $1/usr $1/../package; cd $1/../package; git init -q --template=; git add .; git -c user.name=test -c user.email=test@example.test commit -qm first; git gc -q
tar -cf ../package.tar .; rm -rf $PWD`
	// timeWork runs in the guest. The writable layer, which has /disk, is on a block device.
	timeWork = `from() { root=$1 program=$2; shift 2; PYTHONHOME=$root/usr $root/loader --library-path $root $root/$program "$@"; }
timed() { row="$1 $2"; shift 2; read began _ </proc/uptime; "$@" >&2 || exit; read ended _ </proc/uptime; echo $row $began $ended; }
python() { timed python-$2 $1 from $1 python3 -S -c '` + pythonWork + `'; }
cp -a /original /disk; sync
from /original python3 -S -c 'import os
for d, _, names in os.walk("/disk"):
  for name in names: os.posix_fadvise(os.open(d + "/" + name, 0), 0, 0, os.POSIX_FADV_DONTNEED)'
python /disk cold; python /image cold
for i in 1 2 3 4 5; do python /disk warm; python /image warm; done
cat /package.tar >/dev/null
for at in /disk /bind; do
	mkdir $at/package; cd $at/package; timed unpack $at tar -xf /package.tar
	from /disk git status >&2; sleep 2; timed git-status $at from /disk git status
done`
)

// BenchmarkVMFiles sets the file server beside a block device.
func BenchmarkVMFiles(b *testing.B) {
	n, root := emulatedNode(b), b.TempDir()
	shell(b, "cd "+root+"; mkdir image; tar -xOf "+imageArchive+" layer.tar | tar -x; (set -- $PWD/image; "+packWork+"); cp -a image original")
	on := new(*n).withProfile("firecracker", "rootfs = 'ephemeral'\n[backends.firecracker]\nsnapshots = false") // so that no turn pays for a clone's first use of a page
	times := map[string]samples{"python-cold": {}, "python-warm": {}, "unpack": {}, "git-status": {}}
	for b.Loop() {
		got := on.run(timeWork, oci.WithRootFSPath(root), bind(b.TempDir(), "/bind"))
		require.Zero(b, got.code, got.stderr)
		for line := range strings.Lines(got.stdout) {
			var work, place string
			var began, ended float64
			must(fmt.Sscan(line, &work, &place, &began, &ended))
			times[work].add(place[1:], (ended-began)*1000)
		}
	}
	times["python-cold"].show("Python's start, cold, ms", 50, "disk", "image")
	times["python-warm"].show("Python's start, warm, ms", 50, "disk", "image")
	times["unpack"].show("Unpacking a package, ms", 50, "disk", "bind")
	times["git-status"].show("git status, ms", 50, "disk", "bind")
}
