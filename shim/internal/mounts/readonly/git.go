package readonly

import (
	"errors"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// This file has what placeholders must look like for git to keep working, on the host and in the container.

// git init fails unless it can replace .git/config. So where the host has no such file, the container sees a symlink to
// sandboxConfig in its place. git follows that, and no git on the host reads the file that it leads to.
const (
	sandboxConfig = "config.sandbox"
	// git init sets core.filemode to false if the configuration is a symlink, and this included file overrides that.
	fileModeSetting = "config.sample"
)

// gitFiles are the placeholders in a git directory that must be files, with content that changes nothing.
var gitFiles = map[string]string{
	"config":          "",
	"config.worktree": "",
	// libgit2 takes only a path that starts with ./ or ../ as relative.
	"commondir":   "./\n",
	sandboxConfig: "[core]\n[include]\n\tpath = hooks/" + fileModeSetting + "\n",
}

// sampleHooks are the files that git init copies from its template. It fails unless they exist or can be created.
var sampleHooks = []string{
	"applypatch-msg", "commit-msg", "fsmonitor-watchman", "post-update", "pre-applypatch", "pre-commit", "pre-merge-commit",
	"pre-push", "pre-rebase", "pre-receive", "prepare-commit-msg", "push-to-checkout", "sendemail-validate", "update",
}

// These are what the container sees in place of a placeholder. They are paths in the guard's namespace.
const (
	hooksDir   = "/hooks"
	configLink = "/config"
	// ignoredDir is for any other directory. git would take an empty one for untracked, and git clean and git stash -u would
	// then fail to remove it.
	ignoredDir = "/ignored"
)

// makeGitCovers must run in the guard's namespace.
func makeGitCovers() error {
	files := map[string]string{
		path.Join(ignoredDir, ".gitignore"):  "*\n",
		path.Join(hooksDir, fileModeSetting): "[core]\n\tfilemode = true\n",
	}
	for _, hook := range sampleHooks {
		files[path.Join(hooksDir, hook+".sample")] = ""
	}
	for name, content := range files {
		if err := os.MkdirAll(path.Dir(name), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(name, []byte(content), 0o644); err != nil { //nolint:gosec // Any user may read them.
			return err
		}
	}
	return os.Symlink(sandboxConfig, configLink)
}

// coverSource returns what to show in place of a placeholder, or "" to show the host's file.
func coverSource(n *node) string {
	if !isUnusedPlaceholder(n) {
		return ""
	}
	inGit := path.Base(n.parent().String()) == ".git"
	switch name := path.Base(n.path); {
	case n.is(unix.S_IFDIR) && inGit && name == "hooks":
		return hooksDir
	case n.is(unix.S_IFDIR):
		return ignoredDir
	case inGit && name == "config":
		return configLink
	default:
		return ""
	}
}

// provideSandboxConfig gives configLink a target, since some programs that walk a tree fail on a dangling symlink.
func (s *placeholders) provideSandboxConfig(gitDir treePath) error {
	at := gitDir.child(sandboxConfig)
	if err := s.create(at, false); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	n, err := at.openNode()
	if err != nil {
		return ignoreGone(err)
	}
	defer n.close()
	return s.adopt(n)
}

// isGitFile reports whether git expects a file at a path, and not a directory.
func isGitFile(at treePath) bool {
	_, listed := gitFiles[path.Base(at.path)]
	// The policy also takes a mount for a .git by its destination.
	isGitMount := slices.Contains(at.tree.Paths, "commondir")
	return listed && (isGitMount || strings.Contains(at.String(), ".git/"))
}

func isGitConfig(at treePath) bool { return path.Base(at.path) == "config" && isGitFile(at) }

// placeholderContent returns the content of a placeholder file.
func placeholderContent(hostPath string) string {
	name := path.Base(hostPath)
	if name == "commondir" && path.Base(path.Dir(path.Dir(hostPath))) == "worktrees" {
		return "../..\n"
	}
	return gitFiles[name]
}
