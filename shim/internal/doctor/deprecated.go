package doctor

import "github.com/bulkhead-runtime/bulkhead/backends"

// legacyStaleCacheDirs supports a backend that implements only the deprecated backends.Sweeper.
func legacyStaleCacheDirs(backend backends.Backend) []string {
	if sweeper, ok := backend.(backends.Sweeper); ok {
		return sweeper.Litter()
	}
	return nil
}
