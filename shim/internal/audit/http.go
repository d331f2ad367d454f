package audit

import "github.com/bulkhead-runtime/bulkhead/internal/network"

// HTTPRecord returns the record of a request. The caller fills in the container's fields.
func HTTPRecord(e network.Exchange) Record {
	return Record{
		Event:   HTTP,
		Attempt: network.Attempt{Action: e.Action, Port: e.Port, Detail: e.Detail, Dropped: e.Dropped},
		Method:  e.Method,
		Host:    e.Host,
		Path:    e.Path,
		Status:  e.Status,
		Rule:    e.Rule,
		Secrets: e.Secrets,
		Tools:   e.Tools,
	}
}
