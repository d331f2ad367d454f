// This module is outside bulkhead's import path, so it cannot use an internal package.
// Run go through ./run-in-module, which adds the product's own requirements and checksums.
module example.test/compat

go 1.27.3

require github.com/bulkhead-runtime/bulkhead v0.0.0

replace github.com/bulkhead-runtime/bulkhead => ../..
