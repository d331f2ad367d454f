package main

// These functions are the vocabulary of the api_*.go files. Most calls of them are in functions named _, which the
// compiler checks and nothing runs.

// hasType compiles only if the function or method has the signature T.
func hasType[T any](T) {}

// pointsTo compiles only if the variable or field has exactly the type T, and can be assigned to.
func pointsTo[T any](*T) {}

// isComparable compiles only if the value still works with == and as a map key.
func isComparable[T comparable](T) {}

// releasedConstant pairs a constant's value now with its value in the first release.
type releasedConstant struct {
	now, released any
}

// constant compiles only if the constant can have the type T. A test compares the two values.
func constant[T comparable](now, released T) releasedConstant {
	return releasedConstant{now: now, released: released}
}
