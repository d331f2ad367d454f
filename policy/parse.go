package policy

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy/internal/suggest"
	"github.com/bulkhead-runtime/bulkhead/policy/internal/tomltree"
)

// MaxPolicySize is the size in bytes of the largest policy that Parse reads.
const MaxPolicySize = 1 << 20

const (
	// maxBackends bounds the backends of a policy, the built-in ones included.
	maxBackends = 256
	// maxAnnotationGlobs bounds annotations.allow, which each of a spec's annotations is matched against.
	maxAnnotationGlobs = 4096
)

// Problem is something wrong at one line of a policy.
type Problem struct {
	Line    int    `json:"line"`
	Message string `json:"message"`
}

func (p Problem) String() string { return fmt.Sprintf("line %d: %s", p.Line, p.Message) }

// ParseError lists what is wrong with a policy, in line order.
type ParseError struct {
	Problems []Problem
}

func (e *ParseError) Error() string {
	if more := len(e.Problems) - 1; more > 0 {
		return fmt.Sprintf("%s (and %d more)", e.Problems[0], more)
	}
	return e.Problems[0].String()
}

// Parse reads a policy file. Its error is a [*ParseError].
func Parse(data []byte) (*Policy, error) { return ParseWith(data) }

// ParseWith is [Parse] for a program that has more backends than the built-in ones.
//
// A declaration adds a name that profiles can list, and that [backends.NAME] can give a path. A policy that gives the
// same name to a shim of its own keeps that shim. A declaration with the name of a built-in backend replaces it.
func ParseWith(data []byte, declared ...Declaration) (*Policy, error) {
	if len(data) > MaxPolicySize {
		return nil, &ParseError{[]Problem{{1, "the policy is larger than the limit of 1 MiB; merge rules with globs"}}}
	}
	root, err := tomltree.Parse(data)
	if err != nil {
		return nil, &ParseError{[]Problem{{err.Line, oneLine(shorten(err.Message))}}}
	}
	d := decoder{policy: DefaultWith(declared...), patterns: map[string]*regexp.Regexp{}}
	d.document(root)
	if len(d.problems) > 0 {
		slices.SortStableFunc(d.problems, func(a, b Problem) int { return a.Line - b.Line })
		return nil, &ParseError{d.problems}
	}
	d.policy.protected = d.policy.namedPaths()
	return d.policy, nil
}

// document decodes the sections in the order in which they refer to each other.
func (d *decoder) document(root *node) {
	top := d.fields(root, "version", "default_profile", "audit", "checkpoints", "backends", "profiles", "rules")
	switch v := top["version"]; {
	case v == nil:
		d.fail(root, "version is missing; start the file with version = 1")
	case d.text(v) != "1":
		d.fail(v, "version %s is not one that this bulkhead reads; write version = 1, or upgrade bulkhead", v.Text)
	}
	if n := d.fields(top["audit"], "path")["path"]; n != nil {
		d.policy.auditPath = d.path(n)
	}
	checkpoints := d.fields(top["checkpoints"], "path", "quota")
	if n := checkpoints["path"]; n != nil {
		d.policy.checkpointDir = d.path(n)
	}
	d.policy.checkpointQuota = parseOne(d, checkpoints["quota"], parseSize)
	for name, n := range d.named(top["backends"]) {
		d.backend(name, n)
		if len(d.policy.backends) > maxBackends {
			d.fail(n, "the policy has more than %d backends; remove those that no profile uses", maxBackends)
			return
		}
	}
	for name, n := range d.named(top["profiles"]) {
		d.policy.profiles[name] = d.profile(n)
	}
	d.policy.defaultProfile = d.policy.profiles[builtinProfile]
	if n := top["default_profile"]; n != nil {
		d.policy.defaultProfile = d.profileRef(n)
	}
	if n := top["rules"]; n != nil {
		d.rules(n)
	}
}

// rules reads the [[rules]] list.
func (d *decoder) rules(n *node) {
	if n.Kind != tomltree.List {
		d.fail(n, "rules is a list; start each rule with [[rules]]")
		return
	}
	for i, item := range n.Children {
		if d.stopped() {
			return
		}
		d.policy.rules = append(d.policy.rules, d.rule(i, item))
	}
}

// backend reads one [backends.NAME] table.
func (d *decoder) backend(name string, n *node) {
	_, known := d.policy.backends[name]
	namesShim := slices.ContainsFunc(n.Children, func(field *node) bool { return foldKey(field.Key) == "shim" })
	if isReservedName(name) || known && !namesShim {
		d.knownBackend(name, n)
	} else {
		d.externalShim(name, n)
	}
}

// knownBackend reads the settings of a built-in or declared backend.
func (d *decoder) knownBackend(name string, n *node) {
	b := d.policy.backends[name]
	keys := []string{"path"}
	if b.Snapshots {
		keys = append(keys, "snapshots")
	}
	if b.Platforms {
		keys = append(keys, "platform")
	}
	f := d.fields(n, keys...)
	b.Platform = d.platform(f["platform"])
	b.Path = d.path(f["path"])
	b.ColdBoot = d.choice(f["snapshots"], "true", "false") == 1
	d.policy.backends[name] = b
}

// externalShim reads a backend that is another installed shim.
func (d *decoder) externalShim(name string, n *node) {
	f := d.fields(n, "shim", "isolation")
	if f["shim"] == nil || f["isolation"] == nil {
		d.fail(n, "%s is not a built-in backend; give it a shim and an isolation, or %s",
			name, suggest.Fix(name, d.policy.backendNames()))
		return
	}
	b := Backend{
		Name:      name,
		Shim:      d.text(f["shim"]),
		Isolation: Isolation(d.choice(f["isolation"], isolationNames...)),
	}
	d.policy.backends[name] = candidate{b, capabilitiesOfShim(b.Isolation)}
}

func (d *decoder) profile(n *node) *profile {
	f := d.fields(n, "backends", "traits", "rootfs", "checkpoints", "setuid", "gpu", "limits", "network", "secrets", "http",
		"monitor", "mode", "waive", "mounts", "capabilities", "hooks", "loggers", "annotations")
	allowed := func(section string) *node { return d.fields(f[section], "allow")["allow"] }

	p := newProfile(strings.TrimSpace(n.Key))
	p.line = n.Line
	if b := f["backends"]; b != nil {
		p.Backends = d.words(b, d.policy.backendNames())
		if len(items(b)) == 0 {
			d.fail(b, "backends is empty, so nothing could run; list at least one, such as gvisor")
		}
	}
	p.Traits = d.words(f["traits"], traitNames())
	rootfs := d.choice(f["rootfs"], "persistent", "ephemeral", "shared")
	p.Ephemeral = rootfs == 1
	p.SharedRootfs = rootfs == 2
	d.allowCheckpoints(p, f["checkpoints"], f["rootfs"])
	p.Setuid = d.choice(f["setuid"], "false", "true") == 1
	p.GPU = d.choice(f["gpu"], "false", "true") == 1
	p.Limits = d.limits(f["limits"])
	p.Monitor = d.monitor(f["monitor"])
	modeIsKnown := d.network(p, f["network"])
	d.secrets(p, f["secrets"])
	d.httpRules(p, f["http"])
	if modeIsKnown {
		d.checkInterceptedEgress(p, f["secrets"], f["http"])
	}

	p.AuditOnly = d.choice(f["mode"], "enforce", "audit") == 1
	p.Waive = d.waivers(f["waive"])
	d.mounts(p, f["mounts"])
	p.Capabilities = parseEach(d, allowed("capabilities"), parseCapability)
	p.Hooks = parseEach(d, allowed("hooks"), parsePath)
	p.Loggers = parseEach(d, allowed("loggers"), parsePath)
	p.Annotations = parseEach(d, allowed("annotations"), parseGlob)
	if count := len(p.Annotations); count > maxAnnotationGlobs {
		d.fail(f["annotations"], "annotations.allow has %d entries and the limit is %d; merge them with globs",
			count, maxAnnotationGlobs)
	}
	return p
}

func (d *decoder) limits(n *node) Limits {
	f := d.fields(n, "memory", "cpus", "pids", "disk", "lifetime", "grace")
	limits := Limits{
		Memory:   parseOne(d, f["memory"], parseSize),
		CPUs:     parseOne(d, f["cpus"], parseCPUs),
		Pids:     parseOne(d, f["pids"], parseCount),
		Disk:     parseOne(d, f["disk"], parseSize),
		Lifetime: parseOne(d, f["lifetime"], ParseDuration),
		Grace:    parseOne(d, f["grace"], ParseDuration),
	}
	switch {
	case limits.Grace == 0:
	case f["lifetime"] == nil:
		d.fail(f["grace"], "grace counts back from the end of lifetime, which is not set; set lifetime, or remove grace")
	case limits.Lifetime > 0 && limits.Grace >= limits.Lifetime:
		d.fail(f["grace"], "grace is %s and lifetime is %s, so the workload would get SIGTERM as it starts; shorten grace",
			limits.Grace, limits.Lifetime)
	}
	return limits
}

func (d *decoder) waivers(n *node) []string {
	if n == nil {
		return nil
	}
	var known []string
	for _, c := range catalogue {
		known = append(known, c.ID)
	}
	ids := d.words(n, known)
	for _, id := range ids {
		if !waivable(id) {
			d.fail(n, "%s cannot be waived; remove it from waive", id)
		}
	}
	return ids
}

func (d *decoder) profileRef(n *node) *profile {
	name := strings.ToLower(d.text(n))
	p := d.policy.profiles[name]
	if p != nil {
		return p
	}
	fix := d.policy.fixProfileName(name)
	if name == "" {
		d.fail(n, "%s is empty; %s", n.Key, fix)
	} else {
		d.fail(n, "there is no profile %s; %s", n.Text, fix)
	}
	return nil
}

// fixProfileName says what to write in place of a name that no profile has.
func (p *Policy) fixProfileName(name string) string {
	// With more profiles than this, the search for the nearest name takes too long.
	const maxSearched = 256
	if len(p.profiles) > maxSearched {
		return "define it, or correct the name"
	}
	return suggest.Fix(name, slices.Sorted(maps.Keys(p.profiles)))
}

func (d *decoder) rule(index int, n *node) rule {
	f := d.fields(n, "name", "match", "profile")
	r := rule{line: n.Line}
	if f["name"] != nil {
		r.name = d.text(f["name"])
	} else {
		r.name = fmt.Sprintf("rule %d", index+1)
	}
	if f["profile"] == nil {
		d.fail(n, "%s has no profile; add profile = 'NAME'", r.name)
	} else {
		r.profile = d.profileRef(f["profile"])
	}
	match := d.fields(f["match"], fieldNamespace, fieldPodNamespace, fieldRuntime, fieldAnnotations)
	for _, field := range []string{fieldNamespace, fieldPodNamespace, fieldRuntime} {
		if m := match[field]; m != nil {
			r.conditions = append(r.conditions, d.condition(field, "", m))
		}
	}
	if m := match[fieldAnnotations]; m != nil && d.requireTable(m) {
		r.conditions = d.annotationConditions(r.conditions, "", m)
	}
	if len(r.conditions) == 0 && len(d.problems) == 0 {
		d.fail(n, "%s has nothing to match, so it would match everything; "+
			"add match = { namespace = 'NAME' }, or set default_profile", r.name)
	}
	return r
}

func (d *decoder) condition(field, key string, n *node) condition {
	c := condition{field: field, key: key, globs: parseEach(d, n, parseGlob)}
	if field == fieldPodNamespace || field == fieldRuntime {
		for i, g := range c.globs {
			c.globs[i] = strings.ToLower(g)
		}
	}
	return c
}

// annotationConditions joins nested keys again: TOML reads an unquoted
// example.com/team as a table named example.
func (d *decoder) annotationConditions(to []condition, prefix string, table *node) []condition {
	for _, n := range table.Children {
		switch {
		case len(prefix)+len(n.Key) > maxKey:
			d.fail(n, "an annotation's key is longer than the limit of %d bytes; shorten it", maxKey)
			return to
		case n.Kind == tomltree.Table && len(n.Children) > 0:
			to = d.annotationConditions(to, prefix+n.Key+".", n)
		default:
			to = append(to, d.condition(fieldAnnotations, strings.TrimSpace(prefix+n.Key), n))
		}
	}
	return to
}
