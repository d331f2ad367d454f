package policy

import (
	"errors"
	"path"
	"strings"
)

// IsPathGlob reports whether an entry of mounts.allow or mounts.readonly is a pattern for [path.Match]. Without a *, the
// characters ? and [ stand for themselves.
func IsPathGlob(entry string) bool { return strings.Contains(entry, "*") }

func checkPathGlob(entry string) error {
	if !IsPathGlob(entry) {
		return nil
	}
	if strings.Contains(entry, "**") {
		return errors.New("has **, which is not supported; write one * for each level of directories")
	}
	for name := range strings.SplitSeq(entry, "/") {
		if _, err := parseGlob(name); err != nil {
			return err
		}
	}
	return nil
}

// withinEntry is [within] for a directory that may be a glob.
func withinEntry(p, entry string) bool {
	if !IsPathGlob(entry) {
		return within(p, entry)
	}
	names := strings.Split(p, "/")
	depth := strings.Count(entry, "/") + 1
	if p == "/" || len(names) < depth {
		return false
	}
	matched, _ := path.Match(entry, strings.Join(names[:depth], "/"))
	return matched
}

// inGlob reports whether l is in a directory that an absolute glob matches.
//
// Symlinks are followed only in the part before the first wildcard. The rest must match the real path, because the users
// whom the wildcard stands for can make their own directory a symlink to anywhere.
func (a *admission) inGlob(l Location, glob string) bool {
	fixed := glob[:strings.LastIndex(glob[:strings.IndexAny(glob, `*?[\`)], "/")]
	rest := glob[len(fixed):]
	base := a.host.Locate("/" + fixed)

	matchesBelow := func(p, dir string) bool {
		return within(p, dir) && withinEntry(path.Join("/", p[len(dir):]), rest)
	}
	return matchesBelow(l.Path, base.Path) ||
		matchesBelow(l.Origin, base.Origin) ||
		l.Device == base.Device && matchesBelow(l.Inner, base.Inner)
}
