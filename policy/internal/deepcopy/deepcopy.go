// Package deepcopy copies plain data, such as an OCI spec.
//
// It walks the Go types, so it also copies a field that a later runtime spec adds. Unlike a round trip through JSON,
// it keeps nil apart from empty, and it does not copy the bytes of strings.
package deepcopy

import "reflect"

// Of returns a copy of value that shares no pointer, slice or map with it. The value must have no cycles.
//
// Unexported fields are copied by assignment. That suits types whose private state never changes, such as netip.Addr
// and regexp.Regexp.
func Of[T any](value T) T {
	unshare(reflect.ValueOf(&value).Elem())
	return value
}

// unshare replaces everything that the settable value v refers to with a copy.
func unshare(v reflect.Value) {
	switch v.Kind() {
	case reflect.Struct:
		for i := range v.NumField() {
			if field := v.Field(i); field.CanSet() {
				unshare(field)
			}
		}
	case reflect.Array:
		unshareElements(v)
	case reflect.Pointer:
		if !v.IsNil() {
			v.Set(copyOf(v.Elem()).Addr())
		}
	case reflect.Interface:
		if !v.IsNil() {
			v.Set(copyOf(v.Elem()))
		}
	case reflect.Slice:
		if !v.IsNil() {
			elements := reflect.MakeSlice(v.Type(), v.Len(), v.Len())
			reflect.Copy(elements, v)
			unshareElements(elements)
			v.Set(elements)
		}
	case reflect.Map:
		if !v.IsNil() {
			entries := reflect.MakeMapWithSize(v.Type(), v.Len())
			for entry := v.MapRange(); entry.Next(); {
				entries.SetMapIndex(entry.Key(), copyOf(entry.Value()))
			}
			v.Set(entries)
		}
	}
}

func unshareElements(list reflect.Value) {
	// Most elements in a spec are strings, such as the names of system calls, and those are immutable.
	if list.Type().Elem().Kind() == reflect.String {
		return
	}
	for i := range list.Len() {
		unshare(list.Index(i))
	}
}

// copyOf returns an addressable deep copy of v.
func copyOf(v reflect.Value) reflect.Value {
	c := reflect.New(v.Type()).Elem()
	c.Set(v)
	unshare(c)
	return c
}
