package policy

import (
	"strings"

	"golang.org/x/mod/semver"
)

// checkRuncVersion refuses a runc that lacks the fixes for CVE-2025-31133, CVE-2025-52565 and CVE-2025-52881.
func (a *admission) checkRuncVersion(version string) {
	offline := a.Host == nil || a.Host.Backend == nil
	if version == "" && offline {
		return
	}
	if !runcHasFixes(version) {
		a.refuse("runc.version", "runc '%s' is not known to have the fixes of 1.2.8, 1.3.3 and 1.4.0 for three escapes; "+
			"upgrade it, or waive runc.version if your distribution has backported them", version)
	}
}

func runcHasFixes(version string) bool {
	// Distributions add a suffix, as in 1.3.3-0ubuntu1 and 1.4.0~rc2+ds1. Only a release candidate's affects the order.
	suffix := strings.TrimLeft(version, "0123456789.")
	v := "v" + strings.TrimSuffix(version, suffix)
	if strings.HasPrefix(strings.TrimLeft(suffix, "-~"), "rc") {
		v += "-rc"
	}

	firstFixed := "v1.4.0"
	switch semver.MajorMinor(v) {
	case "v1.2":
		firstFixed = "v1.2.8"
	case "v1.3":
		firstFixed = "v1.3.3"
	}
	return semver.Compare(v, firstFixed) >= 0
}
