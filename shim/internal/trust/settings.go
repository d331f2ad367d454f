package trust

import (
	"strings"
)

// setting is a key in a client's configuration files whose value is the path of its roots.
type setting struct {
	key string
	// files are the usual ones. $NAME stands for the file that this variable names.
	files []string
}

var (
	gitSetting = setting{"sslCAInfo", []string{
		"/etc/gitconfig", "/usr/local/etc/gitconfig", "~/.gitconfig", "~/.config/git/config", ".git/config",
		"$GIT_CONFIG_SYSTEM", "$GIT_CONFIG_GLOBAL",
	}}
	pipSetting = setting{"cert", []string{
		"/etc/pip.conf", "/etc/xdg/pip/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf", "$PIP_CONFIG_FILE",
	}}
	npmSetting = setting{"cafile", []string{
		"/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc", "~/.npmrc", ".npmrc",
		"$NPM_CONFIG_USERCONFIG", "$NPM_CONFIG_GLOBALCONFIG",
	}}
	condaSetting = setting{"ssl_verify", []string{"/etc/conda/.condarc", "/opt/conda/.condarc", "~/.condarc", "$CONDARC"}}
	cargoSetting = setting{"cainfo", []string{"/usr/local/cargo/config.toml", "~/.cargo/config.toml", ".cargo/config.toml"}}
	awsSetting   = setting{"ca_bundle", []string{"~/.aws/config", "$AWS_CONFIG_FILE"}}
)

// values returns each value that a setting has in any of its files.
func (im *image) values(s setting) []string {
	var values []string
	for _, file := range s.files {
		if name, isVariable := strings.CutPrefix(file, "$"); isVariable {
			file = im.env[name]
		}
		text, _ := im.readFile(file)
		values = append(values, findValues(string(text), s.key)...)
	}
	return values
}

// findValues returns the values on the lines "key = value" and "key: value" of an INI, TOML or YAML file. It ignores
// sections, so a root that git has for one URL counts for all.
func findValues(text, key string) []string {
	const maxValues = 16
	var values []string
	for line := range strings.Lines(text) {
		separator := strings.IndexAny(line, "=:")
		if separator < 0 || !strings.EqualFold(strings.TrimSpace(line[:separator]), key) {
			continue
		}
		value, _, _ := strings.Cut(line[separator+1:], " #")
		value = strings.Trim(value, " \t\r\n\"'")
		if value != "" && len(values) < maxValues {
			values = append(values, value)
		}
	}
	return values
}
