package gateway

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// openSet is as strict as the kernel about closing what is not open.
type openSet map[netip.AddrPort]bool

func (s openSet) change(opened, closed []netip.AddrPort) error {
	for _, d := range opened {
		s[d] = true
	}
	for _, d := range closed {
		if !s[d] {
			return fmt.Errorf("%s is not open", d)
		}
		delete(s, d)
	}
	return nil
}

func (s openSet) list() string {
	return fmt.Sprint(slices.SortedFunc(maps.Keys(s), netip.AddrPort.Compare))
}

func testRules() *rules {
	return newRules([]policy.Destination{{Name: "site.test", Port: 443}, {Name: "*.wild.test"}, {Prefix: netip.MustParsePrefix("10.0.5.0/24"), Port: 5432}},
		[]netip.Prefix{netip.MustParsePrefix("198.51.100.7/24")})
}

func addresses(texts ...string) (list []netip.Addr) {
	for _, text := range texts {
		list = append(list, netip.MustParseAddr(text))
	}
	return list
}

func TestWhatIsPublic(t *testing.T) {
	r := testRules()
	for _, a := range addresses("203.0.113.1", "172.32.0.1", "100.128.0.1", "2001:db8::1", "64:ff9b::203.0.113.1") {
		assert.True(t, r.public(a), a)
	}
	for _, a := range addresses("169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254", "0.0.0.0", "127.1.1.1", "172.31.0.1",
		"255.255.255.255", "198.51.100.200", "::1", "::ffff:10.0.0.1", "64:ff9b::169.254.169.254", "64:ff9b::198.51.100.1", "2002:a00:1::", "fe80::1", "ff02::1") {
		assert.False(t, r.public(a), a)
	}
}

func TestAWildcardCoversTheNamesBelowItAlone(t *testing.T) {
	for name, want := range map[string]bool{
		"site.test": true, "a.wild.test": true, "a.b.wild.test": true,
		"wild.test": false, "notwild.test": false, "a.site.test": false, "site.test.other.test": false, `a\.wild.test`: false, "": false,
	} {
		assert.Equal(t, want, testRules().allowsName(name, 443), name)
	}
	assert.False(t, testRules().allowsName("site.test", 80))
}

func TestAnAddressIsOpenForItsTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		open := openSet{}
		n := newNames(testRules(), open)
		sweepAfter := func(d time.Duration) {
			time.Sleep(d)
			ticks := make(chan time.Time, 1)
			ticks <- time.Now()
			close(ticks)
			require.NoError(t, n.expire(ticks))
		}
		require.NoError(t, n.learn("site.test", addresses("203.0.113.1", "203.0.113.2", "10.0.0.1"), time.Minute))
		require.NoError(t, n.learn("other.test", addresses("203.0.113.3"), time.Minute))
		sweepAfter(time.Minute)
		assert.Equal(t, "[203.0.113.1:443 203.0.113.2:443]", open.list())
		require.NoError(t, n.learn("site.test", addresses("203.0.113.2"), time.Minute))
		require.NoError(t, n.learn("site.test", addresses("203.0.113.2"), 0))
		sweepAfter(grace + time.Second)
		assert.Equal(t, "[203.0.113.2:443]", open.list())
		sweepAfter(time.Minute)
		assert.Empty(t, open)
	})
}

func TestAFloodGetsFewRecordsAndTheRestAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		j := newJournal(&out)
		j.ready(nil, nil)
		const flood = 100_000
		for i := range flood {
			j.note(network.Attempt{Action: network.Blocked, Name: fmt.Sprint("n", i)})
			time.Sleep(time.Millisecond)
		}
		j.flush()
		accounted := 0
		for _, line := range strings.Split(strings.TrimSpace(out.String()), "\n")[1:] {
			var r network.Report
			require.NoError(t, json.Unmarshal([]byte(line), &r))
			if accounted += r.Attempt.Dropped; r.Attempt.Action == network.Blocked {
				accounted++
			}
		}
		assert.Equal(t, flood, accounted)
		assert.InDelta(t, recordBurst+100, strings.Count(out.String(), "\n"), 2)
	})
}

func TestNothingOfTheSandboxsQueryGoesUpstreamButAnAllowedName(t *testing.T) {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	defer conn.Close()
	asked := make(chan *dns.Msg, 8)
	go func() {
		_ = dns.ActivateAndServe(nil, conn, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			asked <- query
			reply := new(dns.Msg).SetReply(query)
			for _, text := range []string{"site.test. 7 CNAME edge.test.", "edge.test. 60 A 203.0.113.1", "unrelated.test. A 203.0.113.9"} {
				record, _ := dns.NewRR(text)
				reply.Answer = append(reply.Answer, record)
			}
			_ = w.WriteMsg(reply)
		}))
	}()
	open := openSet{}
	g := &gateway{Config: network.Config{Enforced: policy.EgressAllowlist}, rules: testRules(), names: newNames(testRules(), open), log: newJournal(nil)}
	r := newResolver(g, []upstream{{address: conn.LocalAddr().(*net.UDPAddr).AddrPort()}})

	assert.Equal(t, dns.RcodeNameError, r.answer(new(dns.Msg).SetQuestion("secret.site.test.", dns.TypeA), false).Rcode)
	assert.Empty(t, r.answer(new(dns.Msg).SetQuestion("site.test.", dns.TypeHTTPS), false).Answer)
	query := new(dns.Msg).SetQuestion("SiTe.tESt.", dns.TypeA).SetEdns0(4000, true)
	query.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_LOCAL{Code: dns.EDNS0LOCALSTART, Data: []byte("secret")}}
	reply := r.answer(query, false)
	assert.Equal(t, query.Question, reply.Question)
	require.Len(t, asked, 1)
	got := <-asked
	want := new(dns.Msg).SetQuestion("site.test.", dns.TypeA).SetEdns0(udpSize, false)
	want.Id = got.Id
	assert.Equal(t, want.String(), got.String())
	assert.Equal(t, "[203.0.113.1:443]", open.list())
	_, ttl := addressesIn(reply, "site.test.")
	assert.Equal(t, 7*time.Second, ttl)
}
