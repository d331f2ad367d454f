package gvisor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// oldestRelease is the date of the first release with runsc update, without which no pod with limits can start.
const oldestRelease = "20260202"

// requiredFlags are the latest of the flags that bulkhead passes. They and runsc update decide for a runsc that reports no
// release, as a plain go build of its module does. A change to them needs a new question in describeRunsc.
var requiredFlags = []string{"--allow-suid=true", "--nvproxy=true", "--overlay2=none", "--pod-init-config="}

// releaseDate finds the date in a version such as release-20260202.0, Debian's 0.0~20221219.0, or the Go module's
// v0.0.0-20261203234649-79e94b173005, in which the time of day follows.
var releaseDate = regexp.MustCompile(`\b20[0-9]{6}([0-9]{6})?\b`)

// runscInfo is what a runsc says about itself.
type runscInfo struct {
	Version string `json:"version"`
	// Rejects is runsc's complaint about requiredFlags, if it has one.
	Rejects string `json:"rejects,omitempty"`
	// LacksUpdate is whether it has no command update. Only one that reports no release is asked.
	LacksUpdate bool `json:"lacks_update,omitempty"`
	// ProtectsInit is whether it takes protectInitFlag.
	ProtectsInit bool `json:"protects_init,omitempty"`
}

// tooOld finishes a sentence about the program if bulkhead cannot use it, and is otherwise empty.
func (r runscInfo) tooOld() string {
	if date := releaseDate.FindString(r.Version); date != "" && date < oldestRelease {
		return "is version " + r.Version + ", older than release-" + oldestRelease
	}
	if r.Rejects != "" {
		return "is too old for bulkhead's flags (" + r.Rejects + ")"
	}
	if r.LacksUpdate {
		return "has no command update, so it is older than release-" + oldestRelease
	}
	return ""
}

const installHint = "install gVisor release-" + oldestRelease + " or later, as https://gvisor.dev/docs/user_guide/install/ says"

// findRunsc returns the policy's runsc. If that names none, it returns the first usable one of two: that on PATH, and the one
// that bulkhead's packages install in lib/bulkhead, where it does not shadow the host's own.
func (b *backend) findRunsc(ctx context.Context, settings policy.Backend) (string, policy.BackendStatus) {
	packagedDirs := oci.PackagedDirs()
	program, problem := oci.Find(settings, "runsc", installHint, packagedDirs...)
	if problem != "" {
		return "", policy.BackendStatus{Problem: problem}
	}

	problem = b.checkRunsc(ctx, program)
	switch {
	case problem == "":
		return program, policy.BackendStatus{}
	case settings.Path != "":
		fix := "remove backends." + settings.Name + ".path from the policy, or " + installHint
		return "", policy.BackendStatus{Problem: problem + "; " + fix}
	}
	for _, dir := range packagedDirs {
		if packaged, err := exec.LookPath(filepath.Join(dir, "runsc")); err == nil && b.checkRunsc(ctx, packaged) == "" {
			return packaged, policy.BackendStatus{PassedOver: problem}
		}
	}
	return "", policy.BackendStatus{Problem: problem + "; " + installHint}
}

// checkRunsc says that a program is too old, or returns "".
func (b *backend) checkRunsc(ctx context.Context, program string) string {
	info, err := b.describeRunsc(ctx, program)
	if err != nil {
		return "" // It does not run at all, and runsc create will say why.
	}
	if reason := info.tooOld(); reason != "" {
		return program + " " + reason
	}
	b.checked.Store(program, info)
	return ""
}

// infoOf returns what Probe has found out about a program, or else asks it.
func (b *backend) infoOf(ctx context.Context, program string) runscInfo {
	checked, _ := b.checked.Load(program)
	info, known := checked.(runscInfo)
	if !known {
		info, _ = b.describeRunsc(ctx, program)
	}
	return info
}

// describeRunsc starts a process only the first time that a binary is seen on this host, or for a wrapper script.
func (b *backend) describeRunsc(ctx context.Context, program string) (info runscInfo, err error) {
	answer, err := oci.AskOnce(program, b.cacheDir, "info2", func() (string, error) {
		info, err := askRunsc(ctx, program)
		if err == nil && info.Rejects == "" && !releaseDate.MatchString(info.Version) {
			info.LacksUpdate, err = lacksUpdate(ctx, program)
		}
		if err != nil {
			return "", err
		}
		text, err := json.Marshal(info)
		return string(text), err
	})
	if err != nil {
		return info, err
	}
	err = json.Unmarshal([]byte(answer), &info)
	return info, err
}

// askRunsc runs runsc --version with fewer and fewer flags, so that a current release needs only one process.
func askRunsc(ctx context.Context, program string) (runscInfo, error) {
	allFlags := append(slices.Clone(requiredFlags), "--"+protectInitFlag+"="+protectInitValue)
	info := runscInfo{ProtectsInit: true}
	for i, flags := range [][]string{allFlags, requiredFlags, nil} {
		output := runscOutput(ctx, program, slices.Concat(flags, []string{"--version"})...)
		if _, version, found := strings.Cut(output, "runsc version"); found {
			info.Version = firstLine(version)
			return info, nil
		}

		// A binary's answer is cached, so a failure that may pass must not be taken for a missing flag.
		if oci.IsELF(program) && !strings.Contains(output, "flag provided but not defined") {
			break
		}
		info.ProtectsInit = false
		if i > 0 {
			info.Rejects = cmp.Or(firstLine(output), strings.Join(flags, " "))
		}
	}
	return runscInfo{}, errors.New("it does not answer --version")
}

// lacksUpdate asks for the command's help, which needs no container.
func lacksUpdate(ctx context.Context, program string) (bool, error) {
	output := runscOutput(ctx, program, "help", "update")
	if output == "" {
		return false, errors.New("it does not answer help")
	}
	return strings.Contains(output, "not understood"), nil
}

// runscOutput returns only the output, because the shim's reaper may take the exit status first.
func runscOutput(ctx context.Context, program string, args ...string) string {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.WaitDelay = time.Second
	output, _ := cmd.CombinedOutput()
	return string(output)
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(text, "\n")
	return strings.TrimSpace(line)
}
