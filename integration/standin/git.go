// Package standin has the handlers that stand in for a git host and for the models' APIs, in the tests and the demo.
// Each answers 401 unless it gets the real credential.
package standin

import (
	"net/http"
	"net/http/cgi" //nolint:gosec // Httpoxy was fixed in Go 1.6.3.
	"os/exec"
)

// Git serves the repositories under root with git's smart HTTP protocol. Whoever has the token as the password may
// fetch and push.
func Git(root, token string) (http.Handler, error) {
	git, err := exec.LookPath("git")
	if err != nil {
		return nil, err
	}
	// git http-backend accepts a push only if REMOTE_USER is set.
	backend := &cgi.Handler{
		Path: git,
		Args: []string{"http-backend"},
		Env:  []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=agent"},
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != token {
			w.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			http.Error(w, "the token is wrong", http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(w, r)
	}), nil
}
