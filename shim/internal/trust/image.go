package trust

import (
	"bytes"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moby/sys/user"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

const (
	// maxFileSize bounds one file, and maxTotalSize all that are read for a container.
	maxFileSize  = 4 << 20
	maxTotalSize = 16 << 20
	// maxEntries bounds the entries that are read of one directory, and the matches of one pattern.
	maxEntries = 2048
	// maxProblems bounds what a container adds to the shim's log.
	maxProblems = 8
)

var errNoCertificate = errors.New("it has no certificate")

// image reads a container's files and settings, those in its volumes included.
type image struct {
	files *mounts.View
	init  *specs.Process
	env   map[string]string
	home  string
	// unread is what is left of maxTotalSize.
	unread int64
	// parsed has the certificates of each PEM file or directory that has been read, by its resolved path.
	parsed    map[string][]certificate
	keyStores keyStoreParser
	problems  []error
}

func newImage(files *mounts.View, init *specs.Process) *image {
	im := &image{
		files:  files,
		init:   init,
		env:    parseEnv(init.Env),
		unread: maxTotalSize,
		parsed: map[string][]certificate{},
	}
	im.home = im.findHome()
	return im
}

// findHome returns init's HOME. A runtime takes that from /etc/passwd if the spec has none.
func (im *image) findHome() string {
	if home := im.env["HOME"]; home != "" {
		return home
	}
	passwd, _ := im.readFile("/etc/passwd")
	isInit := func(u user.User) bool { return int64(u.Uid) == int64(im.init.User.UID) }
	users, _ := user.ParsePasswdFilter(bytes.NewReader(passwd), isInit)
	if len(users) == 0 {
		return "/"
	}
	return users[0].Home
}

func (im *image) report(problem error) {
	isSame := func(other error) bool { return other.Error() == problem.Error() }
	if len(im.problems) < maxProblems && !slices.ContainsFunc(im.problems, isSame) {
		im.problems = append(im.problems, problem)
	}
}

// abs returns the absolute form of a path as init would take it. A leading ~ is its home directory.
func (im *image) abs(p string) string {
	if rest, inHome := strings.CutPrefix(p, "~/"); inHome {
		p = im.home + "/" + rest
	}
	if path.IsAbs(p) {
		return p
	}
	// path.Join would remove a .. that follows a symlink.
	return im.init.Cwd + "/" + p
}

func (im *image) readFile(p string) ([]byte, error) {
	return im.readUpTo(p, maxFileSize)
}

func (im *image) readUpTo(p string, limit int64) ([]byte, error) {
	data, err := im.files.ReadFile(im.abs(p), min(limit, im.unread))
	im.unread -= int64(len(data))
	return data, err
}

// readDir returns the sorted names in a directory, or none if it cannot be read.
func (im *image) readDir(dir string) []string {
	names, _ := im.files.ReadDir(im.abs(dir), maxEntries)
	slices.Sort(names)
	return names
}

// glob returns the paths in dir that a relative pattern can match. A part with no * is not checked to exist.
func (im *image) glob(dir, pattern string) []string {
	matches := []string{dir}
	for part := range strings.SplitSeq(pattern, "/") {
		var next []string
		for _, parent := range matches {
			names := []string{part}
			if strings.Contains(part, "*") {
				names = im.readDir(parent)
			}
			for _, name := range names {
				if matched, _ := path.Match(part, name); matched && len(next) < maxEntries {
					next = append(next, parent+"/"+name)
				}
			}
		}
		matches = next
	}
	return matches
}

// certificates returns those in a PEM file, or in the files of a directory.
func (im *image) certificates(p string) ([]certificate, error) {
	resolved, err := im.files.Resolve(im.abs(p))
	if err != nil {
		return nil, err
	}
	if certs := im.parsed[resolved]; len(certs) > 0 {
		return certs, nil
	}

	data, err := im.readFile(resolved)
	certs := parsePEM(data)
	if err != nil {
		for _, name := range im.readDir(resolved) {
			data, _ := im.readFile(resolved + "/" + name)
			certs = append(certs, parsePEM(data)...)
		}
	}
	switch {
	case len(certs) > 0:
		im.parsed[resolved] = certs
		return certs, nil
	case err != nil:
		return nil, err
	}
	return nil, errNoCertificate
}

// found returns the certificates at those of the paths that have any.
func (im *image) found(paths []string) []certificate {
	var all []certificate
	seen := map[*certificate]bool{}
	for _, p := range paths {
		// Many paths can lead to one file.
		if certs, _ := im.certificates(p); len(certs) > 0 && !seen[&certs[0]] {
			seen[&certs[0]] = true
			all = append(all, certs...)
		}
	}
	return all
}

// named returns the certificates at a path that a setting names, and reports a problem if there are none.
func (im *image) named(setting, p string) []certificate {
	certs, err := im.certificates(p)
	if err != nil {
		im.report(fmt.Errorf("%s names %.200q: %w", setting, p, err))
	}
	return certs
}

// namedBy returns the certificates that a variable names, or nil if it is not set.
func (im *image) namedBy(variable string) []certificate {
	value := im.env[variable]
	switch {
	case value == "":
		return nil
	case variable == "SSL_CERT_DIR":
		return im.found(strings.Split(value, ":"))
	}
	return im.named(variable, value)
}
