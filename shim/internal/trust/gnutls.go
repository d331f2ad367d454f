package trust

import (
	"fmt"
	"strings"
)

// Debian builds apt and wget with GnuTLS, which reads no variable and only the distribution's bundle. Each can be pointed
// at a configuration file, though.

// addApt uses APT_CONFIG, which apt reads before its other files and not in their place.
func (b *builder) addApt() {
	if b.image.env["APT_CONFIG"] != "" {
		return
	}
	config := fmt.Appendf(nil, "Acquire::https::CaInfo %q;\n", b.systemBundle)
	b.Env.set(b.image.env, "APT_CONFIG", b.addFile("apt.conf", config))
}

// addWget uses SYSTEM_WGETRC. That takes the place of /etc/wgetrc, so it is set only if the file changes nothing.
func (b *builder) addWget() {
	wgetrc, _ := b.image.readFile("/etc/wgetrc")
	if b.image.env["SYSTEM_WGETRC"] != "" || changesWget(string(wgetrc)) {
		return
	}
	// wget adds these roots to the system's.
	config := fmt.Appendf(nil, "ca_certificate = %s/%s\n", b.dir, caFile)
	b.Env.set(b.image.env, "SYSTEM_WGETRC", b.addFile("wgetrc", config))
}

func changesWget(wgetrc string) bool {
	const debianDefault = "passive_ftp = on" // It is wget's own default too.
	for line := range strings.Lines(wgetrc) {
		line = strings.TrimSpace(line)
		if line != "" && line[0] != '#' && line != debianDefault {
			return true
		}
	}
	return false
}
