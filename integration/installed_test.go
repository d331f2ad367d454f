package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// installations each put bulkhead on a host, from the checkout in $CHECKOUT.
var installations = map[string]string{
	"the deb": `(cd $CHECKOUT/bin/dist; sha256sum -c SHA256SUMS)
		dpkg -i --admindir $(mktemp -d) $CHECKOUT/bin/dist/*.deb`,
	"the tarball":  `tar -xzf $CHECKOUT/bin/dist/*.tar.gz; bulkhead-*/bin/bulkhead install; rm -r bulkhead-*`,
	"make install": `git clone -q file://$CHECKOUT clone; make -C clone install; rm -r clone`,
	"go install": `GOBIN=/usr/local/bin GOTOOLCHAIN=auto go -C $CHECKOUT install ./cmd/...
		cp -R $CHECKOUT/bin/tools/runsc $CHECKOUT/bin/tools/gvisor-bin /usr/local/bin`,
}

// TestInstalledBulkheadNeedsNoCheckout installs into an overlay on /usr, and then hides the checkout.
func TestInstalledBulkheadNeedsNoCheckout(t *testing.T) {
	needPackages(t)
	for name, install := range installations {
		t.Run(name, func(t *testing.T) {
			dir := must(os.MkdirTemp("", "i"))
			defer os.RemoveAll(dir)
			require.NoError(t, os.Chmod(dir, 0o711))
			got := runCommand(nil, "unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec", fmt.Sprintf(`
				export CHECKOUT=%s PATH=%s; cd %s
				mkdir layers; mount -t tmpfs tmpfs layers
				for top in usr etc; do
					mkdir layers/$top layers/$top.work
					mount -t overlay -o lowerdir=/$top,upperdir=$PWD/layers/$top,workdir=$PWD/layers/$top.work overlay /$top
				done
				mount -t tmpfs tmpfs /run; mount --bind $BULKHEAD_VAR_LIB /var/lib
				cp $CHECKOUT/bin/tools/containerd $CHECKOUT/bin/tools/ctr /usr/local/bin
				{ %s; } >&2
				mount -t tmpfs tmpfs $CHECKOUT
				containerd --root $PWD/root 2>containerd.log &
				until ctr version >/dev/null 2>&1; do kill -0 $!; sleep 0.1; done
				ctr image import --local %s >/dev/null
				ctr run --rm --runtime %s --cgroup %s/installed %s installed dmesg`,
				filepath.Dir(binDir), strings.TrimPrefix(os.Getenv("PATH"), binDir+":"+toolsDir+":"), dir, install,
				imageArchive, runtimeName, cgroupRoot, imageName))
			assert.Contains(t, got.stdout, "gVisor", got.stderr)
			assert.Zero(t, got.code)
		})
	}
}
