package wasm

// Litter is the former name of StaleCacheDirs.
//
// Deprecated: Use StaleCacheDirs.
func (b backend) Litter() []string {
	return b.StaleCacheDirs()
}
