package admission

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	// PolicyEnv names the policy file in containerd's environment.
	PolicyEnv = "BULKHEAD_POLICY"
	// DefaultPolicyPath is read if it exists and nothing names another file.
	DefaultPolicyPath = "/etc/bulkhead/policy.toml"
)

// Policy is a policy and where it came from.
type Policy struct {
	*policy.Policy
	// Path is empty for the built-in policy.
	Path string
}

// Name says which policy this is.
func (p Policy) Name() string { return cmp.Or(p.Path, "built-in") }

// PolicyPath returns the file that is in force: the first of configured,
// PolicyEnv and DefaultPolicyPath. It is empty for the built-in policy.
func PolicyPath(configured string) string {
	if path := cmp.Or(configured, os.Getenv(PolicyEnv)); path != "" {
		return path
	}
	// A dangling symlink is a policy that is missing, not the absence of one.
	if _, err := os.Lstat(DefaultPolicyPath); errors.Is(err, fs.ErrNotExist) {
		return ""
	}
	return DefaultPolicyPath
}

// LoadPolicy reads the policy that is in force. There is no fallback from a
// file that cannot be used: the next in line might allow more.
func LoadPolicy(configured string, all []backends.Backend) (Policy, error) {
	path := PolicyPath(configured)
	if path == "" {
		return BuiltinPolicy(all), nil
	}
	if !filepath.IsAbs(path) {
		return Policy{}, fmt.Errorf("the policy %s is not an absolute path; start it with /", path)
	}
	p, info, err := ReadPolicy(path, all)
	if err == nil {
		err = CheckOwner(path, info)
	}
	return p, err
}

// BuiltinPolicy returns the policy that applies when there is no file.
func BuiltinPolicy(_ []backends.Backend) Policy { return Policy{Policy: policy.Default()} }

// ReadPolicy reads a policy file, whoever can write to it.
func ReadPolicy(path string, _ []backends.Backend) (Policy, fs.FileInfo, error) {
	data, info, err := readFile(path, policy.MaxPolicySize)
	if err != nil {
		return Policy{}, nil, fmt.Errorf("the policy cannot be read (%w); create it, or name another", err)
	}
	parsed, err := policy.Parse(data)
	if err != nil {
		return Policy{}, nil, fmt.Errorf("%s, %w", path, err)
	}
	abs, err := filepath.Abs(path)
	return Policy{Policy: parsed, Path: abs}, info, err
}

// CheckOwner says why the shim would not trust a policy file.
func CheckOwner(path string, info fs.FileInfo) error {
	if uid := owner(info); uid != 0 && uid != os.Geteuid() {
		return fmt.Errorf("the policy %s belongs to user %d; run chown root %[1]s", path, uid)
	}
	if info.Mode()&0o022 != 0 {
		return fmt.Errorf("the policy %s has mode %04o, so others can write to it; run chmod go-w %[1]s", path, info.Mode().Perm())
	}
	return nil
}

func owner(info fs.FileInfo) int {
	if st, ok := info.Sys().(*syscall.Stat_t); ok {
		return int(st.Uid)
	}
	return -1
}

// readFile reads up to one byte past limit. A FIFO with no writer reads as empty.
func readFile(path string, limit int64) ([]byte, fs.FileInfo, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, nil, err
	}
	data := bytes.NewBuffer(make([]byte, 0, min(info.Size(), limit)+bytes.MinRead))
	_, err = data.ReadFrom(io.LimitReader(f, limit+1))
	return data.Bytes(), info, err
}

// ErrSpecTooLarge is the error for a spec past the limit on its bytes, or on its values.
var ErrSpecTooLarge = errors.New("the spec is larger than the limit of 8 MiB or 300,000 values; pass large data in a mount")

const maxSpecValues = 300_000

// CheckValueCount returns ErrSpecTooLarge for JSON that would take too much memory to decode:
// the three bytes of an empty mount decode to more than a hundred. It leaves syntax errors to the decoding.
func CheckValueCount(data []byte) error {
	// Each value but the last takes two bytes at least.
	if len(data) < 2*maxSpecValues {
		return nil
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	// A number too large for a float64 must not end the count early.
	decoder.UseNumber()
	for count := 0; count <= maxSpecValues; {
		token, err := decoder.Token()
		if err != nil {
			return nil //nolint:nilerr // It is the end of the text, or decoding reports it.
		}
		rest := bytes.TrimLeft(data[decoder.InputOffset():], " \t\r\n")
		isKey := bytes.HasPrefix(rest, []byte(":"))
		if !isKey && token != json.Delim('}') && token != json.Delim(']') {
			count++
		}
	}
	return ErrSpecTooLarge
}

// ReadSpec reads a config.json.
func ReadSpec(path string) (*specs.Spec, error) {
	data, _, err := readFile(path, policy.MaxSpecSize)
	if err != nil {
		return nil, err
	}
	return ParseSpec(data)
}

// ParseSpec reads the contents of a config.json.
func ParseSpec(data []byte) (*specs.Spec, error) {
	if len(data) > policy.MaxSpecSize {
		return nil, ErrSpecTooLarge
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	if err := CheckValueCount(data); err != nil {
		return nil, err
	}
	var spec specs.Spec
	if err := json.Unmarshal(data, &spec); err != nil {
		return nil, fmt.Errorf("the spec is not valid (%w); give an OCI config.json", err)
	}
	return &spec, nil
}
