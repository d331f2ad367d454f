package readonly

import (
	"io"
	"os"
	"path"
	"regexp"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// coreWorktree finds where a submodule is checked out, in its configuration as git writes it. It is compiled on first
// use, since most shims never need it.
var coreWorktree = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?m)^\tworktree = "?(\.\./[^"\n]+)"?$`)
})

// submodulePaths returns what must be protected of the submodules of a git directory, at any depth. git status runs git
// in each of them, so their configuration is as good as the repository's own.
func submodulePaths(gitDir treePath, budget *budget) ([]listedPath, error) {
	var paths []listedPath
	dirs := []treePath{gitDir.child("modules")}
	for len(dirs) > 0 {
		dir := dirs[0]
		dirs = dirs[1:]
		var names []string
		err := budget.eachEntry(dir, func(_ *os.File, name string) error {
			names = append(names, name)
			return nil
		})
		if err != nil {
			return nil, err
		}

		// A submodule's name may have slashes, and only its last directory is a git directory.
		if !slices.Contains(names, "HEAD") {
			for _, name := range names {
				dirs = append(dirs, dir.child(name))
			}
			continue
		}
		dirs = append(dirs, dir.child("modules"))
		for _, name := range []string{"hooks", "config", "config.worktree", "commondir"} {
			paths = append(paths, listedPath{tree: dir.tree, path: path.Join(dir.path, name), matched: true})
		}
		if worktree := worktreeOf(dir); worktree != "" {
			paths = append(paths, listedPath{tree: dir.tree, path: path.Join(dir.path, worktree, ".git"), existing: true})
		}
	}
	return paths, nil
}

// worktreeOf returns the path from a submodule's git directory to its files, or "" if it is not checked out.
func worktreeOf(gitDir treePath) string {
	at := gitDir.child("config")
	if st, err := at.stat(); err != nil || !st.is(unix.S_IFREG) {
		return ""
	}
	file, err := at.open(openFlags)
	if err != nil {
		return ""
	}
	defer file.Close()

	const maxConfig = 64 << 10
	config, _ := io.ReadAll(io.LimitReader(file, maxConfig))
	if match := coreWorktree().FindSubmatch(config); match != nil {
		return string(match[1])
	}
	return ""
}
