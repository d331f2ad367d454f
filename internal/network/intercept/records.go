package intercept

import (
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

// describe returns the request's audit record, without its outcome.
func (x *exchange) describe(action string) network.Exchange {
	record := network.Exchange{
		Action: action,
		Method: truncate(x.request.Method),
		Host:   truncate(x.server.Name),
		Port:   x.Port,
		Path:   truncate(x.values.masks().MaskString(x.path)),
	}
	if x.tools != nil {
		const maxTools = 8
		for _, tool := range x.tools.Tools[:min(len(x.tools.Tools), maxTools)] {
			record.Tools = append(record.Tools, truncate(tool))
		}
	}
	return record
}

// describeAdmitted returns the record of a request that has been let pass, without its status.
func (x *exchange) describeAdmitted() network.Exchange {
	record := x.describe(network.Allowed)
	record.Rule = x.verdict.Rule
	record.Detail = x.unreplacedNote()
	if !x.verdict.Allowed {
		record.Action = network.WouldBlock
		record.Detail = x.verdict.Reason
	}
	for _, c := range x.credentials {
		if !slices.Contains(record.Secrets, c.Env) {
			record.Secrets = append(record.Secrets, c.Env)
		}
	}
	return record
}

// truncate bounds a text that the workload or the server has chosen, so that a record always fits in a report.
func truncate(text string) string {
	const maxLength = 512
	if len(text) <= maxLength {
		return text
	}
	return strings.ToValidUTF8(text[:maxLength], "") + "..."
}
