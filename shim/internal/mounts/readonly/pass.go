package readonly

import (
	"errors"
	"fmt"
	"path"
	"slices"

	"golang.org/x/sys/unix"
)

// reasonReplaced is the Cover.Reason of a path that the policy names, after the first pass.
const reasonReplaced = "made read-only again, after the host replaced or removed it"

type passOptions struct {
	// first is set for the pass before the container is created.
	first bool
	// create allows placeholders for the paths that are missing.
	create bool
}

type passResult struct {
	covers []Cover
	// incomplete is set if a path is missing, and so is not protected.
	incomplete bool
}

// pass is one attempt to bring the mounts in line with the host's files. It skips the mounts that are still in place.
type pass struct {
	guard *Guard
	passOptions
	passResult
	// covered has the paths that are read-only, and unsearched those of them that have not been searched for links.
	covered    map[treePath]bool
	unsearched []treePath
	// anchored has the paths that cannot be renamed or removed.
	anchored map[treePath]bool
	budget   *budget
	// changed is set if a file was replaced during the pass.
	changed bool
}

// reconcile makes passes until the host has left the paths alone for the length of one.
func (g *Guard) reconcile(options passOptions) (passResult, error) {
	const maxPasses = 20
	var covers []Cover
	for range maxPasses {
		p := &pass{
			guard:       g,
			passOptions: options,
			covered:     map[treePath]bool{},
			anchored:    map[treePath]bool{},
			budget:      newBudget(),
		}
		err := p.run()
		covers = append(covers, p.covers...)
		if err != nil || !p.changed {
			return passResult{covers: covers, incomplete: p.incomplete}, err
		}
	}
	if options.first {
		return passResult{}, errors.New("the protected paths keep being replaced")
	}
	// A busy host is no reason to end the workload, and the next pass is due soon.
	return passResult{covers: covers, incomplete: true}, nil
}

func (p *pass) run() error {
	if p.first {
		if err := p.makeMountPoints(); err != nil {
			return err
		}
	}

	// The named paths come before the slow search for links, since one of them may be writable at this moment.
	for _, w := range p.guard.listed {
		walk := &walk{pass: p, parentMustExist: w.matched, existingOnly: w.existing}
		if !p.first {
			walk.reason = reasonReplaced
		}
		if err := walk.follow(w.tree.Names[0], w.path); err != nil {
			return err
		}
	}

	if err := p.coverLinked(); err != nil {
		return err
	}
	return p.guard.mounter.dropAnchorsExcept(p.anchored)
}

// makeMountPoints creates the missing mount points that the spec has in protected paths, where the runtime could not.
func (p *pass) makeMountPoints() error {
	for _, t := range p.guard.trees {
		for _, point := range t.MountPoints {
			isProtected := slices.ContainsFunc(p.guard.listed, func(w listedPath) bool {
				_, within := relativeTo(w.path, point.Path)
				return w.tree == t && within
			})
			if !isProtected {
				continue
			}
			walk := &walk{pass: p, mountPoint: &point}
			if err := walk.follow(t.Names[0], point.Path); err != nil {
				return err
			}
		}
	}
	return nil
}

// treePathsOf returns where the container can reach a path of the host. One file can be in several of its mounts.
func (p *pass) treePathsOf(hostPath string) []treePath {
	var paths []treePath
	for _, t := range p.guard.trees {
		for _, name := range t.Names {
			if relative, within := relativeTo(name, hostPath); within {
				paths = append(paths, treePath{t, relative})
				break
			}
		}
	}
	return paths
}

func (p *pass) isCovered(at treePath) bool {
	for !p.covered[at] && !at.isRoot() {
		at = at.parent()
	}
	return p.covered[at]
}

// anchor keeps the workload from renaming or removing a file, and watches for the host to do so.
func (p *pass) anchor(n *node) error {
	if n.isRoot() || p.anchored[n.treePath] {
		return nil
	}
	if len(p.anchored) == maxAnchors {
		return &LimitError{fmt.Sprintf("%s has more than %d paths to protect", n.tree.Names[0], maxAnchors)}
	}
	p.anchored[n.treePath] = true
	if err := p.guard.placeholders.adopt(n); err != nil {
		return err
	}
	return p.guard.mounter.anchor(n)
}

// cover makes a file read-only in each mount that has it, and each mount that lies in it.
func (p *pass) cover(at treePath, reason string) error {
	for _, name := range at.tree.Names {
		hostPath := path.Join(name, at.path)
		paths := p.treePathsOf(hostPath)
		for _, t := range p.guard.trees {
			isInside := slices.ContainsFunc(t.Names, func(name string) bool {
				_, within := relativeTo(hostPath, name)
				return within
			})
			if isInside {
				paths = append(paths, treePath{t, "."})
			}
		}
		for _, alias := range paths {
			if err := p.coverInTree(alias, reason); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *pass) coverInTree(at treePath, reason string) error {
	if p.isCovered(at) {
		return nil
	}
	n, err := at.openNode()
	if isGone(err) {
		return nil // This mount does not include the submount that has the file.
	}
	if err != nil {
		return err
	}
	defer n.close()

	if at.isRoot() && !at.tree.readOnly {
		// No mount that is made later can take the place of the container's own.
		if !p.first {
			return fmt.Errorf("the whole mount of %s would have to become read-only", at)
		}
		reason = "mounted read-only, since it is a protected path or lies in one"
	}
	// The host may fill a placeholder, or add a symlink to a directory of hooks.
	if n.is(unix.S_IFDIR) {
		if err := p.guard.watcher.watchAll(at); err != nil {
			return err
		}
	}
	source := coverSource(n)
	if source == configLink {
		if err := p.guard.placeholders.provideSandboxConfig(at.parent()); err != nil {
			return err
		}
	}
	isNew, err := p.guard.mounter.cover(n, source)
	if err != nil {
		return err
	}

	p.covered[at] = true
	p.unsearched = append(p.unsearched, at)
	if isNew && reason != "" {
		p.covers = append(p.covers, Cover{Path: at.String(), Reason: reason})
	}
	return nil
}
