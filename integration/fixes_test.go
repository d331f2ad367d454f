package integration

import (
	"io"
	"net"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
)

// Package policy tests that each fix gets a request admitted. These are the fixes that runsc has to accept too.
func TestTheFixesForGVisorsAnnotationsWork(t *testing.T) {
	needBackend(t, "gvisor")
	notUnderEmulation(t, sameOnEveryHost)
	under := func(t *testing.T, settings string) *host {
		return newHost(t, sharedDaemon(t), "default").withProfile("gvisor", settings)
	}

	t.Run("allow-suid", func(t *testing.T) {
		flag := annotate("dev.gvisor.flag.allow-suid", "true")
		assert.Contains(t, under(t, "").requireCreateRefused("annotation.backend", flag), "remove it, and set setuid = true")
		listed := under(t, "annotations.allow = ['dev.gvisor.flag.*']")
		assert.ErrorContains(t, listed.newContainer(newID(), "true", flag).create(nil), "allow-suid", "so that is no fix")

		c := under(t, "setuid = true").startWithSetuidProbe(oci.WithNewPrivileges)
		assert.Equal(t, result{stdout: "0\n"}, c.execAsUser("/setuid show euid", false))
	})
	t.Run("host-uds", func(t *testing.T) {
		socket := t.TempDir() + "/socket"
		listener := must(net.Listen("unix", socket))
		defer listener.Close()
		go func() {
			if conn, err := listener.Accept(); err == nil {
				_, _ = io.Copy(conn, conn)
				_ = conn.Close()
			}
		}()

		request := oci.Compose(bind(socket, "/socket"), annotate("dev.gvisor.flag.host-uds", "open"))
		assert.Contains(t, under(t, "").requireCreateRefused("annotation.backend", request), "list it in annotations.allow")
		h := under(t, "annotations.allow = ['dev.gvisor.flag.host-uds']")
		assert.Equal(t, result{}, h.run("/probe unix /socket", request, withProbe(h, "/probe")))
	})
}
