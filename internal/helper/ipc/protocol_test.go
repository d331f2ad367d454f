package ipc

import (
	"bufio"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

type testConfig struct {
	Name string `json:",omitempty"`
}

var testProtocol = Protocol[testConfig, struct{}]{Program: "bulkhead-test", Version: 2}

func TestEncodeConfigPutsTheVersionBesideTheFields(t *testing.T) {
	for want, config := range map[string]testConfig{
		`{"Version":2,"Name":"a\nb"}`: {Name: "a\nb"},
		`{"Version":2}`:               {},
	} {
		line, err := testProtocol.EncodeConfig(&config)
		require.NoError(t, err)
		require.Equal(t, want+"\n", string(line))
	}

	_, err := testProtocol.EncodeConfig(nil)
	require.ErrorContains(t, err, "not a JSON object")
}

func readConfig(input string) (*testConfig, error) {
	conn := Conn[testConfig, struct{}]{protocol: testProtocol, reader: bufio.NewReader(strings.NewReader(input))}
	return conn.ReadConfig()
}

func TestReadConfigAcceptsThisAndEarlierVersions(t *testing.T) {
	for name, input := range map[string]string{
		"this version":    `{"Version":2,"Name":"a"}` + "\n",
		"earlier version": `{"Version":1,"Name":"a"}` + "\n",
		"no version":      `{"Name":"a"}` + "\n",
		"no newline":      `{"Name":"a"}`,
	} {
		config, err := readConfig(input)
		require.NoError(t, err, name)
		require.Equal(t, &testConfig{Name: "a"}, config, name)
	}
}

func TestReadConfigRefusesALaterVersionByName(t *testing.T) {
	// The version must be blamed, and not the field whose type it has changed.
	_, err := readConfig(`{"Name":["a"],"Version":3}` + "\n")
	var refused *VersionError
	require.ErrorAs(t, err, &refused)
	require.ErrorContains(t, err, "bulkhead-test accepts configs up to version 2, but the shim sent version 3")
}

func TestReadConfigRefusesMissingAndTruncatedConfigs(t *testing.T) {
	_, err := readConfig("")
	require.ErrorIs(t, err, ErrNoConfig)

	_, err = readConfig(`{"Version":2,"Na`)
	require.ErrorContains(t, err, "decode the config")
}
