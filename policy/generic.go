package policy

import (
	"slices"
)

// every reports whether f is true of all the values.
func every[T any](values []T, f func(T) bool) bool {
	return !slices.ContainsFunc(values, func(v T) bool { return !f(v) })
}

func subset[T comparable](a, b []T) bool {
	inB := make(map[T]bool, len(b))
	for _, v := range b {
		inB[v] = true
	}
	return every(a, func(v T) bool { return inB[v] })
}

func sameSet[T comparable](a, b []T) bool { return subset(a, b) && subset(b, a) }

func mapStrings[T any](values []T, f func(T) string) []string {
	texts := make([]string, len(values))
	for i, v := range values {
		texts[i] = f(v)
	}
	return texts
}

func valueOr[T any](p *T, fallback T) T {
	if p == nil {
		return fallback
	}
	return *p
}
