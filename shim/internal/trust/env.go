package trust

import (
	"slices"
	"strings"
)

// Env has the changes to the environment of a container's processes. A nil Env has none.
type Env struct {
	changes []change
	// javaStores have the trust store to name in each variable of a JVM's options.
	javaStores []change
	// original has the values that the client gave init, for the variables that the changes depend on.
	original map[string]string
}

// change sets one variable.
type change struct {
	name, value string
	// dependsOn has the variables that value was worked out from.
	dependsOn []string
}

// set adds a change. env is init's environment, and fallbacks are as in variable.
func (e *Env) set(env map[string]string, name, value string, fallbacks ...string) {
	if isEmptied(env, name) {
		return
	}
	dependsOn := append([]string{name}, fallbacks...)
	for _, variable := range dependsOn {
		e.original[variable] = env[variable]
	}
	e.changes = append(e.changes, change{name: name, value: value, dependsOn: dependsOn})
}

// addJavaOption adds a change that appends the option for a trust store to a variable. env is init's environment.
func (e *Env) addJavaOption(env map[string]string, name, store string) {
	if isEmptied(env, name) {
		return
	}
	e.original[name] = env[name]
	e.javaStores = append(e.javaStores, change{name: name, value: store})
}

// Apply returns the environment for init or an exec, given the one from the client. A client fills an exec's from its own
// copy of the spec, which has none of the changes. Where an exec chooses other roots than init has, its choice stands.
func (e *Env) Apply(env []string) []string {
	if e == nil {
		return env
	}
	given := parseEnv(env)
	differsFromInit := func(name string) bool { return given[name] != "" && given[name] != e.original[name] }

	env = slices.Clone(env)
	for _, c := range e.changes {
		if !isEmptied(given, c.name) && !slices.ContainsFunc(c.dependsOn, differsFromInit) {
			env = setVariable(env, c.name, c.value)
		}
	}
	for _, c := range e.javaStores {
		options := given[c.name]
		named := lastOption(options, trustStoreOption)
		// The last of several options wins, so the container's own can stay.
		if !isEmptied(given, c.name) && (named == "" || named == lastOption(e.original[c.name], trustStoreOption)) {
			env = setVariable(env, c.name, strings.TrimSpace(options+" "+trustStoreOption+c.value))
		}
	}
	return env
}

// isEmptied reports whether a variable is set to the empty string, which is how a container opts out of the change to it.
func isEmptied(env map[string]string, name string) bool {
	value, isSet := env[name]
	return isSet && value == ""
}

func setVariable(env []string, name, value string) []string {
	env = slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") })
	return append(env, name+"="+value)
}

// parseEnv returns an environment by name. As in a runtime, the last of several entries wins.
func parseEnv(env []string) map[string]string {
	values := make(map[string]string, len(env))
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		values[name] = value
	}
	return values
}
