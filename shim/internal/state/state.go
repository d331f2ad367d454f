// Package state owns what is on disk about each container: a record in its
// bundle, and a folder under the run directory that leads to that bundle.
//
// The record is written before anything that it would have to undo, and removed
// last, so clean-up can follow a crash at any point.
package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// Version is the format of the records that this release writes.
const Version = 1

// Record is one container.
type Record struct {
	Version int `json:"version"`
	backends.Instance
	Pod         string            `json:"pod,omitempty"`
	Profile     string            `json:"profile"`
	Backend     string            `json:"backend"`
	Fingerprint string            `json:"fingerprint"`
	AuditPath   string            `json:"audit_path"`
	Created     time.Time         `json:"created"`
	Shim        backends.Identity `json:"shim"`
	// Session and Socket are the shim's.
	Session int    `json:"session,omitempty"`
	Socket  string `json:"socket,omitempty"`

	// Gateway is set before the gateway changes anything.
	Gateway backends.Identity `json:"gateway,omitzero"`

	// Status is creating, created, running, paused or stopped.
	Status string `json:"status"`
	Pid    int    `json:"pid,omitempty"`
	// Exit is set once the exit is in the audit log.
	Exit *Exit `json:"exit,omitempty"`
}

// Exit is how a container ended.
type Exit struct {
	Status int       `json:"status"`
	At     time.Time `json:"at"`
}

// Dir returns the container's folder under the run directory. It can hold
// mounts of the node's files, so it is never removed recursively.
func (r *Record) Dir() string { return filepath.Join(backends.RunDir, r.Namespace, r.ID) }

func (r *Record) file() string  { return filepath.Join(r.Bundle, invocation.RecordFile) }
func (r *Record) spare() string { return filepath.Join(r.Dir(), invocation.RecordFile) }
func (r *Record) link() string  { return filepath.Join(r.Dir(), "bundle") }

// Save writes the record, and its spare once the container has its name.
func (r *Record) Save() error {
	err := r.write(r.file())
	if r.Claimed() {
		err = errors.Join(err, r.SaveSpare())
	}
	return err
}

// SaveSpare writes the copy in Dir, by which the container can be listed and removed if its bundle is lost
// or its record is damaged.
func (r *Record) SaveSpare() error { return r.write(r.spare()) }

func (r *Record) write(file string) error {
	r.Version = Version
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	if err := os.WriteFile(file+".new", data, 0o600); err != nil {
		_ = os.Remove(file + ".new")
		return err
	}
	return os.Rename(file+".new", file)
}

var errDamaged = errors.New("is damaged")

// Load reads the record in a bundle, or its spare if that record is damaged.
func Load(bundle string) (*Record, error) {
	r, err := read(bundle)
	if !errors.Is(err, errDamaged) {
		return r, err
	}
	for _, link := range bundleLinks() {
		if !sameFile(link, bundle) {
			continue
		}
		if spare, spareErr := read(filepath.Dir(link)); spareErr == nil {
			return spare, nil
		}
	}
	return nil, err
}

// bundleLinks returns the link to the bundle of each container on the host.
func bundleLinks() []string {
	links, _ := filepath.Glob(filepath.Join(backends.RunDir, "[^.]*", "*", "bundle"))
	return links
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

func read(bundle string) (*Record, error) {
	data, err := os.ReadFile(filepath.Join(bundle, invocation.RecordFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var r Record
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	if r.Version > Version {
		return nil, fmt.Errorf("the record in %s has format %d, from a later bulkhead; upgrade again to remove that container", bundle, r.Version)
	}
	if err == nil && (r.Namespace == "" || r.ID == "" || r.Bundle == "") {
		err = errors.New("it names no container")
	}
	if err != nil {
		return nil, fmt.Errorf("the record in %s %w: %w", bundle, errDamaged, err)
	}
	return &r, nil
}

// Claim takes the container's name on this node, which several containerds may share.
func (r *Record) Claim() error {
	// A container with a user namespace must be able to reach its root through these.
	if err := os.MkdirAll(r.Dir(), 0o711); err != nil {
		return err
	}
	err := os.Symlink(r.Bundle, r.link())
	if !errors.Is(err, fs.ErrExist) {
		return err
	}
	// A record that cannot be read still shows that its container is there.
	other, _ := os.Readlink(r.link())
	if _, err := Load(r.link()); !errors.Is(err, fs.ErrNotExist) && other != r.Bundle {
		return fmt.Errorf("another containerd on this node runs %s/%s, from %s; use another name: %w", r.Namespace, r.ID, other, fs.ErrExist)
	}
	// Its bundle was removed with no clean-up.
	return errors.Join(os.Remove(r.link()), os.Symlink(r.Bundle, r.link()))
}

// Claimed reports whether the name is this container's. If it is not, then
// neither is anything that a backend keeps under that name.
func (r *Record) Claimed() bool {
	bundle, err := os.Readlink(r.link())
	return err == nil && bundle == r.Bundle
}

// Remove gives the name up and removes the record.
func (r *Record) Remove() error {
	if r.Claimed() {
		_, _ = os.Remove(r.spare()), os.Remove(r.spare()+".new")
		if err := os.Remove(r.link()); err != nil {
			return err
		}
	}
	_ = unix.Rmdir(r.Dir()) // not empty if the name is another container's
	if err := os.Remove(r.file()); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Abandoned returns the containers that nobody will remove: containerd has
// dropped their bundles, or is not there to notice that their shims are gone.
func Abandoned() (records []*Record) {
	for _, link := range bundleLinks() {
		dir := filepath.Dir(link)
		r, err := Load(link)
		if errors.Is(err, fs.ErrNotExist) {
			r, err = Load(dir)
		}
		if errors.Is(err, fs.ErrNotExist) {
			// Its shim died before it had made anything but the link.
			r, err = &Record{Instance: backends.Instance{Namespace: filepath.Base(filepath.Dir(dir)), ID: filepath.Base(dir)}}, nil
			r.Bundle, _ = os.Readlink(link)
		}
		if err != nil || !r.Claimed() {
			continue
		}
		// The shim may have another mount namespace than this process.
		if _, err := os.Stat(fmt.Sprintf("/proc/%d/root%s", r.Shim.Pid, r.file())); !r.Shim.Alive() || errors.Is(err, fs.ErrNotExist) {
			records = append(records, r)
		}
	}
	return records
}

// List returns the containers on this node. The error names those that it had to leave out.
func List() ([]*Record, error) {
	var records []*Record
	var errs []error
	for _, link := range bundleLinks() {
		if r, err := Load(link); err == nil {
			records = append(records, r)
		} else if !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return records, errors.Join(errs...)
}
