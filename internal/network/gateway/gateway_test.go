package gateway

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// fakeAllowSet is an allowSet in memory. Like an nftables set, it fails to remove an element that it does not have.
type fakeAllowSet map[netip.AddrPort]bool

func (s fakeAllowSet) update(added, removed []netip.AddrPort) error {
	for _, destination := range added {
		s[destination] = true
	}
	for _, destination := range removed {
		if !s[destination] {
			return fmt.Errorf("%s is not in the set", destination)
		}
		delete(s, destination)
	}
	return nil
}

func (s fakeAllowSet) String() string {
	return fmt.Sprint(slices.SortedFunc(maps.Keys(s), netip.AddrPort.Compare))
}

// reportLog collects what a reporter sends.
type reportLog []network.Report

func (l *reportLog) send(report network.Report) error {
	*l = append(*l, report)
	return nil
}

func newTestPolicy() *egressPolicy {
	allow := []policy.Destination{
		{Name: "site.test", Port: 443},
		{Name: "*.wild.test"},
		{Prefix: netip.MustParsePrefix("10.0.5.0/24"), Port: 5432},
	}
	sandboxPrefix := netip.MustParsePrefix("198.51.100.7/24")
	return newEgressPolicy(allow, []netip.Prefix{sandboxPrefix})
}

// newTestGateway returns a gateway with the test policy as its allow-list. It does not touch the kernel.
func newTestGateway(set allowSet) *gateway {
	egress := newTestPolicy()
	return &gateway{
		Config:   network.Config{Enforced: policy.EgressAllowlist},
		reporter: newReporter(new(reportLog).send, false),
		egress:   egress,
		names:    newResolvedNames(egress, set),
	}
}

func addresses(texts ...string) []netip.Addr {
	var list []netip.Addr
	for _, text := range texts {
		list = append(list, netip.MustParseAddr(text))
	}
	return list
}

func TestFirstReportHasTheMovedInterfacesOnlyOnRequest(t *testing.T) {
	eth0 := netns.Interface{Name: "eth0"}
	moved := &network.MovedInterfaces{Interfaces: []netns.Interface{eth0}}
	for name, tc := range map[string]struct {
		reportMoved bool
		startErr    error
		want        network.Report
	}{
		"current shim":         {reportMoved: true, want: network.Report{Moved: moved}},
		"first release's shim": {want: network.Report{}},
		"failed start":         {startErr: errors.New("no nftables"), want: network.Report{Error: "no nftables"}},
	} {
		var sent reportLog
		g := &gateway{
			Config:   network.Config{ReportMoved: tc.reportMoved},
			reporter: newReporter(sent.send, false),
			links:    []*linkPair{{Interface: eth0}},
		}
		g.reportStart(tc.startErr)
		assert.Equal(t, reportLog{tc.want}, sent, name)
	}
}
