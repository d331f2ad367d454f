package policy

import (
	"cmp"
	"net/url"
	"path"
	"slices"
	"strings"
)

// The shim opens a process's streams on the host, as root.

func (a *admission) checkLogs() {
	for _, log := range slices.Compact(slices.Clone(a.Logs)) {
		uri, err := url.Parse(log)
		fifo, isFIFO := strings.CutPrefix(log, "fifo://")
		switch {
		case log == "":
		case path.IsAbs(fifo):
			a.checkFIFO(fifo, isFIFO)
		case err == nil && (uri.Scheme == "binary" || uri.Scheme == "binary-v2"):
			a.checkLogger(uri)
		case err == nil && uri.Scheme == "file" && path.IsAbs(uri.Path):
			a.checkWrite("log.uri", "the log file", uri.Path)
		default:
			a.refuse("log.uri", "the log URI %s is not one that bulkhead knows; use a FIFO, file:///PATH or binary:///PATH",
				log)
		}
	}
}

func (a *admission) checkLogger(uri *url.URL) {
	query := uri.Query()
	nerdctl := path.Base(uri.Path) == "nerdctl" && len(query) == 1 && query.Has(nerdctlLoggerKey)
	if why := a.untrustedReason(uri.Path, a.profile.Loggers, nerdctl); why != "" {
		a.refuse("log.uri", "the logger %s %s; use another log driver, %s",
			uri.Path, why, a.untrustedProgramFix(uri.Path, "loggers.allow"))
	} else if nerdctl {
		a.checkNerdctlLogger(uri.Path, query.Get(nerdctlLoggerKey))
	}
}

// checkFIFO lets a client create its FIFOs in its state directory, or in any directory that is not protected.
// A FIFO that is named by a fifo:// URI was chosen by a user, so it is also checked as a log file.
func (a *admission) checkFIFO(name string, byURI bool) {
	fifo := a.host.Locate(name)
	if exposure := a.clientStateExposure(fifo); exposure != "" {
		a.refuse("log.uri", "the FIFO %s%s; make it elsewhere", describePath(name, fifo.Path), exposure)
	} else if byURI {
		a.checkWrite("log.uri", "the FIFO", name)
	}
}

// checkWrite applies the rules for a writable mount to a path that is written to on the container's behalf.
func (a *admission) checkWrite(check, what, name string) {
	if !path.IsAbs(name) {
		a.refuse(check, "%s %s is not an absolute path; start it with /", what, name)
		return
	}
	b := bind{Source: Source{Location: a.host.Locate(name)}, written: name}
	b.layerFindings = a.inspectLayers(b)
	subject := what + " " + b.describe()
	exposure := cmp.Or(a.sourceExposure(b), b.exposure)
	file, err := a.host.File(b.Path)
	listed := a.allowListed(b)
	switch {
	case exposure != "":
		a.refuse(check, "%s%s; write it elsewhere", subject, exposure)
	case err == nil && !file.Type.IsDir() && file.Links > 1:
		a.refuse(check, "%s has another hard link, which could be a protected file; name a new file", subject)
	case !listed && a.profile.Mounts != nil:
		a.refuse(check, "%s%s is outside mounts.allow of profile %s; "+
			"write it to a directory of that list, or add its directory", subject, b.unlisted, a.profile.Name)
	}
	if !listed && a.floors.listedMounts {
		a.refuse("floor.mounts", "trait tool-authority rules out %s%s; "+
			"write it to a directory in mounts.allow of profile %s", subject, b.unlisted, a.profile.Name)
	}
}
