package intercept

import (
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/scrub"
)

// This file records the placeholders that are on their way to where they are not replaced. One is worthless there, but a
// workload that sends it has been misconfigured, or has tried to give its key away.

const (
	detailOtherHost = "a placeholder was sent to a host that is not one of its secret's"
	detailNoTLS     = "a placeholder was sent without TLS, where it is never replaced"
)

// requestLine gives a record the method and path, if the stream is HTTP/1. Nothing is decided by it.
var requestLine = regexp.MustCompile(`^([A-Z]{3,16}) (/[^? ]*)\S* HTTP/1\.`)

// Watch returns a function to call with each piece of a stream that is not terminated, or nil if there are no placeholders.
// host is asked for the stream's server when one is found.
func (i *Interceptor) Watch(host func() string, port uint16) func(piece []byte) {
	if len(i.settings().credentials) == 0 {
		return nil
	}
	finder := i.values.placeholders().NewFinder()
	var method, path string
	return func(piece []byte) {
		if match := requestLine.FindSubmatch(piece); match != nil {
			method, path = string(match[1]), truncate(string(match[2]))
		}
		if names := finder.Next(piece); len(names) > 0 {
			i.config.Report(network.Exchange{
				Action:  network.Placeholder,
				Method:  method,
				Host:    host(),
				Port:    port,
				Path:    path,
				Secrets: names,
				Detail:  detailNoTLS,
			})
		}
	}
}

// CheckQuery looks for placeholders in the name of a DNS query, which is in lower case. A long one takes several labels.
func (i *Interceptor) CheckQuery(name string) {
	join := func(text string) string { return strings.ReplaceAll(strings.ToLower(text), ".", "") }
	var names []string
	for _, c := range i.settings().credentials {
		if len(name) >= len(c.placeholder) && strings.Contains(join(name), join(c.placeholder)) {
			names = append(names, c.Env)
		}
	}
	if len(names) > 0 {
		i.config.Report(network.Exchange{
			Action:  network.Placeholder,
			Host:    name,
			Secrets: names,
			Detail:  "a placeholder was sent in a DNS query",
		})
	}
}

// watchForPlaceholders checks the request's head, and has its body checked as it is read.
func (x *exchange) watchForPlaceholders(s *settings) {
	isStray := func(c credential) bool { return !x.mayGet(c) }
	if !slices.ContainsFunc(s.credentials, isStray) {
		return
	}
	report := func(names []string) {
		names = slices.DeleteFunc(names, func(name string) bool {
			return !slices.ContainsFunc(s.credentials, func(c credential) bool { return c.Env == name && isStray(c) })
		})
		if len(names) == 0 {
			return
		}
		record := x.describe(network.Placeholder)
		record.Secrets = names
		record.Detail = detailOtherHost
		if x.ServerName == "" {
			record.Detail = detailNoTLS
		}
		x.config.Report(record)
	}

	head := []byte(x.request.RequestURI + " " + x.request.Host + "\n")
	for name, values := range x.request.Header {
		head = append(head, name+": "+strings.Join(values, "\n")+"\n"...)
	}
	finder := x.values.placeholders().NewFinder()
	report(finder.Next(head))
	x.body = &watchedReader{Reader: x.body, finder: finder, report: report}
}

type watchedReader struct {
	io.Reader
	finder *scrub.Finder
	report func(names []string)
}

func (r *watchedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.report(r.finder.Next(p[:n]))
	return n, err
}
