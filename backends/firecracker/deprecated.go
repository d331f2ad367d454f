package firecracker

// Litter is the former name of StaleCacheDirs. With it, the backend still implements backends.Sweeper.
//
// Deprecated: Use [backends.CacheSweeper].
func (b *backend) Litter() []string {
	return b.StaleCacheDirs()
}
