package doctor

import "strings"

// Status is the severity of a Finding.
type Status string

// The values of Status. A Problem means that some workload cannot run, or does not get the isolation that it asks for.
const (
	OK      Status = "ok"
	Warning Status = "warning"
	Problem Status = "problem"
)

// Finding is the result of one check.
type Finding struct {
	Subject string `json:"subject"`
	Status  Status `json:"status"`
	Message string `json:"message"`
	Fix     string `json:"fix,omitempty"`
}

func passed(subject, message string) Finding {
	return Finding{Subject: subject, Status: OK, Message: message}
}

func warning(subject, message, fix string) Finding {
	return Finding{Subject: subject, Status: Warning, Message: message, Fix: fix}
}

func problem(subject, message, fix string) Finding {
	return Finding{Subject: subject, Status: Problem, Message: message, Fix: fix}
}

// fromMessage makes a Finding from one of bulkhead's messages, which have the form "what is wrong; how to fix it".
func fromMessage(subject string, status Status, text string) Finding {
	message, fix, _ := strings.Cut(text, "; ")
	return Finding{Subject: subject, Status: status, Message: message, Fix: fix}
}
