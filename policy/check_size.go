package policy

import (
	"cmp"
	"fmt"
	"math"
	"reflect"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Bounds on the parts of a spec, an exec's process and an update. docs/checks.md states them.
const (
	// maxItems and maxText apply to each list, map and string that has no bound of its own in sizeBounds.
	maxItems = 4096
	maxText  = MaxPathLength

	maxHooks = 256
	maxKey   = 512
	// maxSeccompTerms bounds a profile's rules, counting each once for each of its names and conditions.
	maxSeccompTerms = 16384
)

type sizeBound struct{ items, text int }

// sizeBounds are keyed by a field's JSON name. Where text is math.MaxInt, only the size of the request bounds it.
var sizeBounds = map[string]sizeBound{
	"mounts":         {MaxMounts, maxText},
	"annotations":    {MaxAnnotations, math.MaxInt},
	"args":           {1 << 18, math.MaxInt},
	"env":            {1 << 18, math.MaxInt},
	"additionalGids": {1 << 16, maxText}, // NGROUPS_MAX
	"devices":        {1 << 14, maxText}, // --privileged lists all that the host has

	"prestart":        {maxHooks, maxText},
	"createRuntime":   {maxHooks, maxText},
	"createContainer": {maxHooks, maxText},
	"startContainer":  {maxHooks, maxText},
	"poststart":       {maxHooks, maxText},
	"poststop":        {maxHooks, maxText},
}

// checkSize refuses the first list, map or string in v that is past its bound. It walks the Go types, so that a
// field that a later runtime spec adds is bounded too. name is where v is in a spec.
func (a *admission) checkSize(name string, v reflect.Value) {
	at, fault := findOversize(v, sizeBound{maxItems, maxText})
	if fault != "" {
		a.refuse("spec.limit", "%s %s", strings.TrimPrefix(name+at, "."), fault)
	}
}

// findOversize returns the path below v of what is too large, and the rest of a sentence about it.
func findOversize(v reflect.Value, bound sizeBound) (at, fault string) {
	switch v.Kind() {
	case reflect.Pointer:
		return findOversize(v.Elem(), bound)
	case reflect.String:
		if v.Len() > bound.text {
			return "", fmt.Sprintf("has a value of %d bytes and the limit is %d; shorten it", v.Len(), bound.text)
		}
	case reflect.Slice, reflect.Map:
		if v.Len() > bound.items {
			return "", fmt.Sprintf("has %d entries and the limit is %d; merge or remove some", v.Len(), bound.items)
		}
		return findOversizeItem(v, bound)
	case reflect.Struct:
		for i := range v.NumField() {
			if v.Field(i).IsZero() {
				continue
			}
			name, _, _ := strings.Cut(v.Type().Field(i).Tag.Get("json"), ",")
			at, fault = findOversize(v.Field(i), cmp.Or(sizeBounds[name], sizeBound{maxItems, maxText}))
			if fault != "" {
				return "." + name + at, fault
			}
		}
	}
	return "", ""
}

// findOversizeItem is findOversize for the items of a list or a map.
func findOversizeItem(v reflect.Value, bound sizeBound) (at, fault string) {
	if v.Kind() == reflect.Slice {
		for i := 0; i < v.Len() && fault == ""; i++ {
			at, fault = findOversize(v.Index(i), bound)
		}
		return at, fault
	}
	for entry := v.MapRange(); fault == "" && entry.Next(); {
		if size := entry.Key().Len(); size > maxKey {
			return "", fmt.Sprintf("has a key of %d bytes and the limit is %d; shorten it", size, maxKey)
		}
		at, fault = findOversize(entry.Value(), bound)
	}
	return at, fault
}

// checkTotals bounds what is spread over several lists.
func (a *admission) checkTotals() {
	if n := len(a.hooks()); n > maxHooks {
		a.refuse("spec.limit", "the spec has %d hooks and the limit is %d; have one hook run the others", n, maxHooks)
	}
	terms := 0
	for _, rule := range valueOr(a.Spec.Linux.Seccomp, specs.LinuxSeccomp{}).Syscalls {
		terms += max(1, len(rule.Names)) * max(1, len(rule.Args))
	}
	if terms > maxSeccompTerms {
		a.refuse("spec.limit", "the seccomp profile has %d names and conditions and the limit is %d; remove some",
			terms, maxSeccompTerms)
	}
}

// checkMatchedAnnotations bounds the cost of the rules' globs, which grows with the length of what they match.
// A long value cannot count as no match, since the next rule might allow more.
func (a *admission) checkMatchedAnnotations() {
	for _, r := range a.policy.rules {
		for _, c := range r.conditions {
			if size := len(a.Spec.Annotations[c.key]); c.field == fieldAnnotations && size > maxText {
				a.refuse("spec.limit", "the annotation %s, which %s matches, has %d bytes and the limit is %d; shorten it",
					c.key, r.name, size, maxText)
				return
			}
		}
	}
	if size := len(a.cri(criPodNamespace)); size > maxText {
		a.refuse("spec.limit", "the pod's namespace has %d bytes and the limit is %d; shorten it", size, maxText)
	}
}
