package bpfwatch

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// published holds the kernel's IDs of a loaded set, by which other shims open it. The kernel allocates IDs cyclically
// from a range of 2^31, so a stale ID names nothing.
//
// It is stored as JSON in the target of a symlink, because that is written and read atomically.
type published struct {
	Containers ebpf.MapID `json:"containers"`
	Rings      ebpf.MapID `json:"rings"`
	Links      []link.ID  `json:"links"`
	LSM        bool       `json:"lsm"`
}

// publishedFile returns the symlink for this build's programs. Its name is a hash of the object file, since another
// release may have other programs, and of the boot ID, since dir may outlive a reboot.
func publishedFile(dir string) string {
	bootID, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	hash := sha256.New()
	hash.Write(object)
	hash.Write(bootID)
	return filepath.Join(dir, hex.EncodeToString(hash.Sum(nil)[:8]))
}

// join opens the set that is published in file.
func join(file string) (_ *Programs, err error) {
	text, err := os.Readlink(file)
	if err != nil {
		return nil, err
	}
	var ids published
	if err := json.Unmarshal([]byte(text), &ids); err != nil {
		return nil, err
	}

	p := &Programs{lsm: ids.LSM}
	defer func() {
		if err != nil {
			p.Close()
		}
	}()
	for _, id := range ids.Links {
		attached, err := link.NewFromID(id)
		if err != nil {
			return nil, err
		}
		p.links = append(p.links, attached)
	}
	p.containers, err = ebpf.NewMapFromID(ids.Containers)
	if err != nil {
		return nil, err
	}
	p.rings, err = ebpf.NewMapFromID(ids.Rings)
	if err != nil {
		return nil, err
	}
	return p, nil
}

// publish stores the set's IDs in file.
func (p *Programs) publish(file string) error {
	containers, err := p.containers.Info()
	if err != nil {
		return err
	}
	rings, err := p.rings.Info()
	if err != nil {
		return err
	}

	ids := published{LSM: p.lsm}
	ids.Containers, _ = containers.ID()
	ids.Rings, _ = rings.ID()
	for _, attached := range p.links {
		info, err := attached.Info()
		if err != nil {
			return err
		}
		ids.Links = append(ids.Links, info.ID)
	}

	text, err := json.Marshal(ids)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(file), 0o711); err != nil {
		return err
	}
	_ = os.Remove(file)
	return os.Symlink(string(text), file)
}
