package readonly

import (
	"maps"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// linkCache keeps the results of the searches for links. A search can take seconds, and a file that the host replaces
// during one is writable until it ends.
type linkCache struct {
	inCovers map[treePath]*coveredLinks
	// hardLinks maps each other name of a file in linked to its protected name.
	linked    map[fileID]treePath
	hardLinks map[treePath]treePath
}

// coveredLinks are the links at or below one covered path.
type coveredLinks struct {
	// top is the path's status when it was searched. A change to its entries changes that, but a deeper one does not.
	top status
	// symlinks has the target of each symlink that may lead out of the path.
	symlinks map[treePath]string
	// linked has the files with more than one name.
	linked map[fileID]treePath
}

// coverLinked covers the other ways to change what a covered path shows: the targets of the symlinks in it, and the other
// hard links to its files. The workload cannot make a new hard link, since link(2) does not cross mounts.
func (p *pass) coverLinked() error {
	linked := map[fileID]treePath{}
	for len(p.unsearched) > 0 {
		links, err := p.linksIn(p.unsearched[0])
		if err != nil {
			return err
		}
		p.unsearched = p.unsearched[1:]
		maps.Copy(linked, links.linked)

		for link, target := range links.symlinks {
			reason := "made read-only, since the symlink " + link.String() + " leads to it"
			walk := &walk{pass: p, link: link.String(), reason: reason}
			if err := walk.follow(link.parent().String(), target); err != nil {
				return err
			}
		}
	}

	if err := p.findHardLinks(linked); err != nil {
		return err
	}
	for link, protected := range p.guard.links.hardLinks {
		walk := &walk{pass: p, existingOnly: true, reason: "made read-only, since it is a hard link to " + protected.String()}
		if err := walk.follow(link.tree.Names[0], link.path); err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) linksIn(top treePath) (*coveredLinks, error) {
	topStatus, err := top.stat()
	if err != nil {
		return &coveredLinks{}, ignoreGone(err)
	}
	if cached := p.guard.links.inCovers[top]; cached != nil && cached.top == topStatus {
		return cached, nil
	}

	links := &coveredLinks{top: topStatus, symlinks: map[treePath]string{}, linked: map[fileID]treePath{}}
	// Agents keep whole checkouts among their settings, and pnpm fills those with links. No program takes them for settings.
	isCheckout := func(dir treePath) bool {
		_, err := dir.child(".git").stat()
		return dir != top && err == nil
	}
	err = p.search(top, topStatus, isCheckout, func(at treePath, st status) error {
		if st.is(unix.S_IFREG) && st.links > 1 {
			links.linked[st.id] = at
		}
		if st.is(unix.S_IFLNK) {
			return links.addSymlink(at, top)
		}
		return nil
	})
	p.guard.links.inCovers[top] = links
	return links, err
}

func (l *coveredLinks) addSymlink(link, top treePath) error {
	n, err := link.openNode()
	if err != nil {
		return ignoreGone(err)
	}
	defer n.close()
	target, err := n.readLink()
	if err != nil {
		return ignoreGone(err)
	}
	isPlain := !path.IsAbs(target) && path.Clean(target) == target
	staysInside := isPlain && strings.HasPrefix(path.Join(link.parent().String(), target), top.String()+"/")
	if !staysInside {
		l.symlinks[link] = target
	}
	return nil
}

// findHardLinks searches all the mounts for the other names of the given files, unless it has done so before.
func (p *pass) findHardLinks(linked map[fileID]treePath) error {
	cache := &p.guard.links
	if maps.Equal(linked, cache.linked) {
		return nil
	}
	cache.linked = linked
	cache.hardLinks = map[treePath]treePath{}
	if len(linked) == 0 {
		return nil
	}

	for _, t := range p.guard.trees {
		root := treePath{t, "."}
		st, err := statAt(t.files.File(), "")
		if err != nil {
			return err
		}
		isCovered := func(dir treePath) bool { return p.covered[dir] }
		err = p.search(root, st, isCovered, func(at treePath, st status) error {
			if protected, isLinked := linked[st.id]; isLinked && !p.covered[at] {
				cache.hardLinks[at] = protected
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// search calls visit for each file at or below a path that is not a directory. It does not enter a directory for which
// skip is true.
func (p *pass) search(at treePath, st status, skip func(treePath) bool, visit func(treePath, status) error) error {
	if !st.is(unix.S_IFDIR) {
		return visit(at, st)
	}
	if skip(at) {
		return nil
	}
	return p.budget.eachEntry(at, func(dir *os.File, name string) error {
		child, err := statAt(dir, name)
		if err != nil {
			return ignoreGone(err)
		}
		return p.search(at.child(name), child, skip, visit)
	})
}

func ignoreGone(err error) error {
	if isGone(err) {
		return nil
	}
	return err
}
