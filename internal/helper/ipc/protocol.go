// Package ipc defines the messages between the shim and a helper program, and is the helper's side of the connection.
// Package helper is the shim's side, and its comment shows both in use.
//
// Each message is a JSON object on one line. The shim sends one config. The helper answers with any number of reports.
// A report with a non-empty "Error" field says that the helper has failed.
//
// A running shim starts whichever helper is on disk, which after an upgrade or a rollback is of another release.
// So a config carries a "Version" field, which this package adds and checks:
//
//   - A helper accepts its own version and every earlier one. A config with no version is version 1.
//   - A helper refuses a later version, since it would silently ignore settings that it does not know.
//   - Raise the version when ignoring a new field would be unsafe. Never rename a field or change its meaning.
//
// The package imports only the standard library, since a helper's start-up time is part of a container's.
package ipc

import (
	"encoding/json"
	"fmt"
)

// Transport says which of the helper's descriptors carry the messages.
type Transport int

const (
	// Stdio sends the config to the helper's stdin, and reads reports from its stdout.
	Stdio Transport = iota
	// Stdin sends the config to the helper's stdin. There are no reports: the helper fails by its exit status.
	Stdin
	// Socket uses a Unix socket on descriptor 3 in both directions, which leaves stdio to the workload.
	Socket
)

// socketFD is the helper's descriptor for the Socket transport.
const socketFD = 3

// DefaultMaxReportSize is the default for Protocol.MaxReportSize.
const DefaultMaxReportSize = 64 << 10

// Protocol declares how the shim talks to one helper. Config and Report must be structs, and Config must not have a
// field named Version. A helper without reports uses struct{} as its Report.
type Protocol[Config, Report any] struct {
	// Program is the file name of the helper.
	Program string
	// Version is the version of Config that this release sends, and the latest that it accepts. It starts at 1.
	Version   int
	Transport Transport
	// MaxReportSize bounds the memory that a compromised helper can make the shim use for one report, in bytes.
	MaxReportSize int
}

// Failure is the report of a helper that has failed. A Report may have the same field, to say more along with it.
type Failure struct {
	Error string
}

// VersionError means that a config is from a later release than the helper.
type VersionError struct {
	Program string
	// Got is the config's version, and Latest is the latest that the helper accepts.
	Got, Latest int
}

func (e *VersionError) Error() string {
	return fmt.Sprintf("%s accepts configs up to version %d, but the shim sent version %d; "+
		"install all of bulkhead's programs from one release", e.Program, e.Latest, e.Got)
}

// EncodeConfig returns the line that the shim sends: the fields of config, preceded by the version.
func (p Protocol[Config, Report]) EncodeConfig(config *Config) ([]byte, error) {
	object, err := json.Marshal(config)
	if err != nil {
		return nil, err
	}
	if object[0] != '{' {
		return nil, fmt.Errorf("the config of %s is not a JSON object", p.Program)
	}

	// The version goes beside the other fields, and not in an envelope, because the first release has none.
	line := fmt.Appendf(nil, `{"Version":%d`, p.Version)
	if string(object) != "{}" {
		line = append(line, ',')
	}
	line = append(line, object[1:]...)
	return append(line, '\n'), nil
}

// DecodeConfig decodes the line that a shim sent. It returns a [*VersionError] for a config of a later version.
func (p Protocol[Config, Report]) DecodeConfig(line []byte) (*Config, error) {
	// The version is checked on its own first, since a later version's fields may not decode.
	header := struct{ Version int }{Version: 1}
	if err := json.Unmarshal(line, &header); err != nil {
		return nil, fmt.Errorf("decode the config: %w", err)
	}
	if header.Version > p.Version {
		return nil, &VersionError{Program: p.Program, Got: header.Version, Latest: p.Version}
	}

	config := new(Config)
	if err := json.Unmarshal(line, config); err != nil {
		return nil, fmt.Errorf("decode the config: %w", err)
	}
	return config, nil
}
