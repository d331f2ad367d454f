package main

import (
	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/cli"
	"github.com/bulkhead-runtime/bulkhead/shim/front"
	"github.com/bulkhead-runtime/bulkhead/shim/resident"
)

// The names that package shim/cli exported.

func _() {
	hasType[func(...backends.Backend) int](cli.Main)
}

// The names that package shim/front exported.

func _() {
	hasType[func() int](front.Main)
}

// The names that package shim/resident exported.

func _() {
	hasType[func(...backends.Backend) int](resident.Main)
}
