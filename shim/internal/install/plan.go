// Package install puts bulkhead on a node, and takes it off again. It first makes
// a plan of the files that differ, so a dry run and a second run are the same work.
package install

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// Step is one change of one file.
type Step struct {
	// Action is create, update or remove.
	Action string `json:"action"`
	Path   string `json:"path"`
	// Adds is the text that goes into containerd's configuration.
	Adds string `json:"adds,omitempty"`

	data []byte
	mode fs.FileMode
	// link is a symlink's target.
	link string
}

// Plan is what is to be done, in order.
type Plan struct {
	Steps []Step   `json:"steps"`
	Notes []string `json:"notes"`
	// Restart is whether containerd must be restarted to see the changes.
	Restart bool `json:"restart"`
}

// write plans a file, and reports whether that is a change.
func (p *Plan) write(path string, data []byte, mode fs.FileMode) bool {
	step := Step{Action: "create", Path: path, data: data, mode: mode}
	if old, err := os.ReadFile(path); err == nil {
		if info, err := os.Stat(path); err == nil && info.Mode() == mode && bytes.Equal(old, data) {
			return false
		}
		step.Action = "update"
	}
	p.Steps = append(p.Steps, step)
	return true
}

func (p *Plan) symlink(path, target string) {
	if old, _ := os.Readlink(path); old != target {
		p.Steps = append(p.Steps, Step{Action: "create", Path: path, link: target})
	}
}

func (p *Plan) remove(path string) {
	if _, err := os.Lstat(path); err == nil {
		p.Steps = append(p.Steps, Step{Action: "remove", Path: path})
	}
}

// Do takes the step. A file is replaced in one move, so a running program keeps its old one.
func (s Step) Do() error {
	if s.Action == "remove" {
		return os.Remove(s.Path)
	}
	// The sandboxes' own users must reach the programs, whatever the caller's umask.
	defer syscall.Umask(syscall.Umask(0o022))
	draft := filepath.Join(filepath.Dir(s.Path), ".bulkhead-new")
	_ = os.Remove(draft)
	defer os.Remove(draft)
	err := os.MkdirAll(filepath.Dir(s.Path), 0o755)
	switch {
	case err != nil:
	case s.link != "":
		err = os.Symlink(s.link, draft)
	default:
		err = s.writeDraft(draft)
	}
	if err != nil {
		return err
	}
	return os.Rename(draft, s.Path)
}

func (s Step) writeDraft(draft string) error {
	f, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if old, statErr := os.Stat(s.Path); statErr == nil && s.mode&0o111 == 0 {
		owner := old.Sys().(*syscall.Stat_t)
		err = f.Chown(int(owner.Uid), int(owner.Gid))
	}
	_, writeErr := f.Write(s.data)
	return errors.Join(err, writeErr, f.Chmod(s.mode), f.Sync(), f.Close())
}
