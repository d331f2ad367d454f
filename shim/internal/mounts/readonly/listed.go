package readonly

import (
	"os"
	"path"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// listedPath is a path that the policy names. It may have symlinks in it.
type listedPath struct {
	tree *tree
	path string
	// matched is set if a glob led to the path. It then gets a placeholder only if its parent exists.
	matched bool
	// existing is set if it never gets one.
	existing bool
}

// listedPaths expands the globs among the tree's paths.
//
// They are expanded only once. A repository that the workload clones is its own, and git could not finish the clone if
// its configuration became read-only half-way.
func (t *tree) listedPaths(budget *budget) ([]listedPath, error) {
	var listed []listedPath
	for _, entry := range t.Paths {
		if !policy.IsPathGlob(entry) {
			listed = append(listed, listedPath{tree: t, path: entry})
			continue
		}
		matches, err := t.expand(entry, budget)
		if err != nil {
			return nil, err
		}
		for _, match := range matches {
			listed = append(listed, listedPath{tree: t, path: match, matched: true})
		}
	}

	for _, l := range slices.Clone(listed) {
		if config := (treePath{t, l.path}); isGitConfig(config) {
			submodules, err := submodulePaths(config.parent(), budget)
			if err != nil {
				return nil, err
			}
			listed = append(listed, submodules...)
		}
	}
	return listed, nil
}

// expand replaces each name of a glob that has a wildcard with the existing names that match it.
func (t *tree) expand(glob string, budget *budget) ([]string, error) {
	matches := []string{"."}
	for pattern := range strings.SplitSeq(glob, "/") {
		var longer []string
		for _, dir := range matches {
			if !strings.ContainsAny(pattern, "*?[") {
				longer = append(longer, path.Join(dir, pattern))
				continue
			}
			err := budget.eachEntry(treePath{t, dir}, func(_ *os.File, name string) error {
				if matched, _ := path.Match(pattern, name); matched {
					longer = append(longer, path.Join(dir, name))
				}
				return nil
			})
			if err != nil {
				return nil, err
			}
		}
		matches = longer
	}
	slices.Sort(matches)
	return slices.DeleteFunc(matches, func(match string) bool { return !t.mayHaveDir(path.Dir(match)) }), nil
}

// mayHaveDir reports false if nothing is at a path. A symlink on the way counts as something.
func (t *tree) mayHaveDir(dir string) bool {
	_, err := treePath{t, dir}.stat()
	return !isMissing(err)
}
