package policy

import (
	"path"
	"slices"
	"strings"
)

// within reports whether the clean path p is dir or lies under it.
func within(p, dir string) bool {
	return strings.HasPrefix(p, dir) && (len(p) == len(dir) || dir == "/" || p[len(dir)] == '/')
}

func withinAny(p string, dirs []string) bool {
	for _, dir := range dirs {
		if within(p, dir) {
			return true
		}
	}
	return false
}

// allWithin reports whether each of the paths is in one of dirs, which may be globs.
func allWithin(paths, dirs []string) bool {
	return every(paths, func(p string) bool {
		return slices.ContainsFunc(dirs, func(dir string) bool { return withinEntry(p, dir) })
	})
}

// literallyWithin reports whether p is in one of dirs as it is written. After a symlink, .. leads anywhere.
func literallyWithin(p string, dirs []string) bool {
	return strings.TrimSuffix(p, "/") == path.Clean(p) && withinAny(path.Clean(p), dirs)
}
