package readonly

import (
	"os"

	"golang.org/x/sys/unix"
)

// coverLinked covers the other ways to change what a covered path shows: the targets of the symlinks in it, and the other
// hard links to its files. The workload cannot make a new hard link, since link(2) does not cross mounts.
func (p *pass) coverLinked() error {
	linked := map[fileID]place{}
	for len(p.unsearched) > 0 {
		at := p.unsearched[0]
		p.unsearched = p.unsearched[1:]
		err := p.search(at, nil, func(at place, st status) error {
			if st.is(unix.S_IFLNK) {
				return p.coverTarget(at)
			}
			if st.is(unix.S_IFREG) && st.links > 1 {
				linked[st.id] = at
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	if len(linked) == 0 {
		return nil
	}

	for _, t := range p.trees {
		err := p.search(place{t, "."}, p.covered, func(at place, st status) error {
			protected, isLinked := linked[st.id]
			if !isLinked {
				return nil
			}
			walk := &walk{pass: p, reason: "made read-only, since it is a hard link to " + protected.String()}
			return walk.follow(t.Names[0], at.path)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) coverTarget(link place) error {
	n, err := link.openNode()
	if err != nil {
		return ignoreGone(err)
	}
	defer n.close()
	target, err := n.readLink()
	if err != nil {
		return ignoreGone(err)
	}
	walk := &walk{pass: p, link: link.String(), reason: "made read-only, since the symlink " + link.String() + " leads to it"}
	return walk.follow(link.parent().String(), target)
}

// search calls visit for each file at or below a place that is not a directory. It leaves out what is at or below skip.
func (p *pass) search(at place, skip map[place]bool, visit func(place, status) error) error {
	n, err := at.openNode()
	if err != nil {
		return ignoreGone(err)
	}
	n.close()
	return p.searchFrom(at, n.status, skip, visit)
}

func (p *pass) searchFrom(at place, st status, skip map[place]bool, visit func(place, status) error) error {
	if skip[at] {
		return nil
	}
	if !st.is(unix.S_IFDIR) {
		return visit(at, st)
	}
	return p.budget.eachEntry(at, func(dir *os.File, name string) error {
		child, err := statAt(dir, name)
		if err != nil {
			return ignoreGone(err)
		}
		return p.searchFrom(at.child(name), child, skip, visit)
	})
}

func ignoreGone(err error) error {
	if isGone(err) {
		return nil
	}
	return err
}
