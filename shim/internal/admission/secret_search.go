package admission

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// minSearchedLength is the length of the shortest value that is searched for. A shorter one would match ordinary text.
const minSearchedLength = 8

// valueSearch finds the secrets' values outside their own variables. Kubernetes expands $(VAR) into other variables and
// into arguments, and nerdctl copies its caller's environment into its hooks.
type valueSearch struct {
	// values has the longest first, since one can contain another.
	values  []secret.Credential
	verdict *policy.Verdict
	// growth is how many bytes the placeholders have added to the request.
	growth int
}

func newValueSearch(values []secret.Credential, verdict *policy.Verdict) *valueSearch {
	values = slices.DeleteFunc(values, func(c secret.Credential) bool { return len(c.Value) < minSearchedLength })
	slices.SortStableFunc(values, func(a, b secret.Credential) int { return cmp.Compare(len(b.Value), len(a.Value)) })
	return &valueSearch{values: values, verdict: verdict}
}

// rewrite searches every string in v, which is at the given field of a spec. It walks the Go types, so that it also
// covers a field that a later runtime spec adds. It stops at the first refusal.
func (s *valueSearch) rewrite(field string, v reflect.Value) {
	if len(s.values) == 0 || !s.verdict.Admitted() {
		return
	}
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		s.rewrite(field, v.Elem())
	case reflect.Struct:
		for i := range v.NumField() {
			if v.Field(i).IsZero() {
				continue
			}
			name, _, _ := strings.Cut(v.Type().Field(i).Tag.Get("json"), ",")
			s.rewrite(strings.Trim(field+"."+name, "."), v.Field(i))
		}
	case reflect.Slice:
		for i := range v.Len() {
			s.rewrite(field, v.Index(i))
		}
	case reflect.Map:
		s.rewriteMap(field, v)
	case reflect.String:
		// These are the fields of a process and of a hook.
		if strings.HasSuffix(field, ".env") || strings.HasSuffix(field, ".args") {
			v.SetString(s.replace(field, v.String()))
		} else {
			s.refuseAny(field, v.String())
		}
	}
}

func (s *valueSearch) rewriteMap(field string, v reflect.Value) {
	annotations, isText := reflect.TypeAssert[map[string]string](v)
	if field != "annotations" || !isText {
		for entry := v.MapRange(); entry.Next(); {
			s.rewrite(field, entry.Key())
			s.rewrite(field, entry.Value())
		}
		return
	}

	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		s.refuseAny("the key of an annotation", key)
		// A client chooses its own values, and must not be able to erase its pod's namespace or a trait with one.
		if strings.HasPrefix(key, "io.kubernetes.cri.") || strings.HasPrefix(key, "io.bulkhead.") {
			s.refuseAny("the annotation "+key, annotations[key])
		} else {
			annotations[key] = s.replace(field, annotations[key])
		}
	}
}

// replace returns text with placeholders in place of the values.
func (s *valueSearch) replace(field, text string) string {
	if len(text) < minSearchedLength || !s.verdict.Admitted() {
		return text
	}
	for _, c := range s.values {
		count := strings.Count(text, c.Value)
		if count == 0 {
			continue
		}
		s.growth += count * (len(c.Placeholder) - len(c.Value))
		if s.growth > policy.MaxSpecSize {
			s.verdict.Violations = append(s.verdict.Violations, policy.Violationf("spec.limit",
				"the placeholders for %s would add more than %d MiB to %s; pass its value only in that variable",
				c.Env, policy.MaxSpecSize>>20, field))
			return text
		}
		text = strings.ReplaceAll(text, c.Value, c.Placeholder)

		change := fmt.Sprintf("replaced the value of %s in %s", c.Env, field)
		if !slices.Contains(s.verdict.Changes, change) {
			s.verdict.Changes = append(s.verdict.Changes, change)
		}
	}
	return text
}

// refuseAny refuses a value in a text whose meaning a placeholder would change, such as a path.
func (s *valueSearch) refuseAny(where, text string) {
	i := slices.IndexFunc(s.values, func(c secret.Credential) bool { return strings.Contains(text, c.Value) })
	if i >= 0 && s.verdict.Admitted() {
		s.verdict.Violations = append(s.verdict.Violations, policy.Violationf("secret.invalid",
			"the value of %s also occurs in %s, where a placeholder cannot stand for it; "+
				"take it out of there, or use a value that is not an ordinary word", s.values[i].Env, where))
	}
}
