package doctor

import (
	"os"
	"os/exec"
	"path/filepath"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// examineShim checks that containerd can find the front binary on PATH, and that the resident is beside it.
//
// It also returns the front's path. If the front is not on PATH, that is a path beside this executable, so that the
// backends can still be tested from an unpacked release.
func examineShim() (string, Finding) {
	const subject = "shim"
	frontPath, err := exec.LookPath(invocation.FrontBinary)
	if err != nil {
		self, _ := os.Executable()
		frontPath = filepath.Join(filepath.Dir(self), invocation.FrontBinary)
		fix := "copy it and " + invocation.ResidentBinary + " to /usr/local/bin"
		return frontPath, problem(subject, invocation.FrontBinary+" is not on PATH", fix)
	}

	resolved, _ := filepath.EvalSymlinks(frontPath)
	_, err = exec.LookPath(filepath.Join(filepath.Dir(resolved), invocation.ResidentBinary))
	if err != nil {
		return frontPath, problem(subject, invocation.ResidentBinary+" is not beside "+resolved, "copy it there")
	}
	return frontPath, passed(subject, frontPath)
}
