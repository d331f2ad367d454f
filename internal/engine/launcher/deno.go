package launcher

import (
	"encoding/json"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs"
)

const (
	denoPath = protocol.EngineDir + "/deno"
	// denoCache is a tmpfs for DENO_DIR. Where Deno cannot write its databases, it says so on a terminal.
	denoCache = "/dev/deno"
	// envModule is run before the script, and sets the variables that Deno itself did not get.
	envModule = protocol.EngineDir + "/env.js"
)

// denoPermissions are the second layer, inside the jail. Files are not narrowed here, since the jail has only the container's.
// A denial wins over any grant. This is a variable so that a test can link a launcher in which the jail stands alone.
var denoPermissions = "--allow-read --allow-write --allow-env --allow-sys --deny-run --deny-ffi --cached-only"

// denoFlags keep Deno from asking, and from loading what the image could have forged. V8 trusts its code cache.
var denoFlags = []string{"--quiet", "--no-prompt", "--no-code-cache"}

// denoEnv keeps Deno from writing more than it must to DENO_DIR, and from looking for a newer release.
var denoEnv = []string{
	"DENO_CACHE_DB_MODE=memory", "DENO_EMIT_CACHE_MODE=disable", "DENO_NO_UPDATE_CHECK=1", "DENO_DISABLE_NODE_SHIM=1",
}

// denoDefaults are for the variables that a spec does not set. Deno would otherwise look for a home directory in /etc/passwd.
var denoDefaults = []string{"HOME=/", "DENO_DIR=" + denoCache}

// startupVariables are those of a spec that Deno may see as it starts. None grants a permission or loads native code, as
// DENO_V8_FLAGS, DENO_PERMISSION_BROKER_PATH, NODE_OPTIONS and LD_PRELOAD can.
var startupVariables = []string{
	"HOME", "HOSTNAME", "PATH", "TMPDIR", "TZ", "LANG", "LC_ALL", "TERM", "NO_COLOR", "FORCE_COLOR", "NODE_ENV",
	"DENO_DIR", "DENO_CERT", "DENO_TLS_CA_STORE", "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "SSL_CERT_DIR",
	"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy",
}

// prepareDeno adds Deno to the engine's directory, and returns the command that runs the script.
func prepareDeno(config *protocol.Config, dir engineDir) (command, error) {
	args, err := dir.addProgram(config.Engine, denoPath)
	if err != nil {
		return command{}, err
	}
	args = slices.Concat(args, []string{"run"}, denoFlags, strings.Fields(denoPermissions))
	if !hasLockFile(config) {
		// Deno would create one, in the image or in a mounted project.
		args = append(args, "--no-lock")
	}
	if config.Network && !slices.Contains(args, "--allow-all") {
		// The gateway decides what the script reaches, since its rules can change while the script runs.
		args = append(args, "--allow-net")
	}
	if config.MemoryLimit > 0 {
		// V8 cannot see the cgroup, and would let garbage pile up beyond the limit.
		args = append(args, fmt.Sprintf("--v8-flags=--max-old-space-size=%d", max(config.MemoryLimit>>20, 1)))
	}

	env, later := splitEnv(config.Process.Env)
	if len(later) > 0 {
		if err := writeEnvModule(dir, later); err != nil {
			return command{}, err
		}
		args = append(args, "--preload", envModule)
	}
	args = slices.Concat(args, []string{config.Program}, config.Process.Args[1:])
	return command{args: args, env: env}, nil
}

// hasLockFile reports whether the script's directory, or one above it, has a deno.lock. The script's path has no symlink.
func hasLockFile(config *protocol.Config) bool {
	root := config.Files.Scratch + rootfs.ContainerDir
	for dir := config.Program; dir != path.Dir(dir); {
		dir = path.Dir(dir)
		if _, err := os.Lstat(path.Join(root, dir, "deno.lock")); err == nil {
			return true
		}
	}
	return false
}

// splitEnv returns Deno's own environment, and the other variables of the spec. The last entry for a name counts.
func splitEnv(specEnv []string) (startup []string, later map[string]string) {
	later = map[string]string{}
	for _, entry := range slices.Concat(denoDefaults, specEnv) {
		if name, value, ok := strings.Cut(entry, "="); ok && name != "" {
			later[name] = value
		}
	}

	startup = slices.Clone(denoEnv)
	for _, name := range startupVariables {
		if value, isSet := later[name]; isSet {
			startup = append(startup, name+"="+value)
			delete(later, name)
		}
	}
	return startup, later
}

func writeEnvModule(dir engineDir, variables map[string]string) error {
	// A worker shares its process's environment, which the script may have changed by then.
	const source = `if (!("WorkerGlobalScope" in globalThis)) for (const [k, v] of Object.entries(%s)) Deno.env.set(k, v);`
	object, err := json.Marshal(variables)
	if err != nil {
		return err
	}
	return dir.write(envModule, fmt.Appendf(nil, source, object))
}
