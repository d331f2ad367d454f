package gateway

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

// reportLog collects what a reporter sends.
type reportLog []network.Report

func (l *reportLog) send(report network.Report) error {
	*l = append(*l, report)
	return nil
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
			Config:  network.Config{ReportMoved: tc.reportMoved},
			reports: newReports(sent.send),
			links:   []*linkPair{{Interface: eth0}},
		}
		g.reportStart(tc.startErr)
		assert.Equal(t, reportLog{tc.want}, sent, name)
	}
}

func TestTheProxyCannotSpeakForTheGateway(t *testing.T) {
	var sent reportLog
	r := newReports(sent.send)
	r.relay(slices.Values([]network.Report{{Error: "forged", Moved: &network.MovedInterfaces{}, Blocked: 2}}))
	r.sendFirst(network.Report{})
	assert.Equal(t, reportLog{{}, {Blocked: 2}}, sent)
}
