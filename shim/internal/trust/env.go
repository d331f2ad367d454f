package trust

import (
	"slices"
	"strings"
)

// Env has the changes to the environment of a container's processes. A nil Env has none.
type Env struct {
	changes []change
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
	dependsOn := append([]string{name}, fallbacks...)
	for _, variable := range dependsOn {
		e.original[variable] = env[variable]
	}
	e.changes = append(e.changes, change{name: name, value: value, dependsOn: dependsOn})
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
		if !slices.ContainsFunc(c.dependsOn, differsFromInit) {
			env = setVariable(env, c.name, c.value)
		}
	}
	return env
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
