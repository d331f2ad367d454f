package doctor

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
)

const tunDevice = "/dev/net/tun"

// examineGateway checks that a gateway could open the TUN device, if a profile that is in use needs a gateway.
func examineGateway(p *policy.Policy, device string) []Finding {
	const subject = "egress gateway"
	var profiles []string
	for name, backendNames := range p.Backends() {
		enforced, settings, err := p.ProfileNetwork(name)
		filtered := err == nil && enforced != policy.EgressNone && settings.Watched != policy.EgressOpen
		if filtered && slices.ContainsFunc(backendNames, func(backend string) bool { return usesGateway(p, backend) }) {
			profiles = append(profiles, name)
		}
	}
	if len(profiles) == 0 {
		return nil
	}
	slices.Sort(profiles)

	f, err := os.OpenFile(device, os.O_RDWR, 0)
	if err != nil {
		message := fmt.Sprintf("%v, so nothing can start under profile %s", err, strings.Join(profiles, ", "))
		fix := "run modprobe tun; if containerd runs in a container, pass " + tunDevice + " into it"
		return []Finding{problem(subject, message, fix)}
	}
	_ = f.Close()
	return []Finding{passed(subject, device)}
}

// usesGateway is false for a WebAssembly runtime, which has no network, and for another shim, which gets no gateway.
func usesGateway(p *policy.Policy, backend string) bool {
	settings, _ := p.Backend(backend)
	return settings.Shim == "" && p.Capabilities(backend).LinuxPrograms
}

// examineProxyAuthFiles reads the network.proxy_auth_file of each profile that is in use, as a shim would.
func examineProxyAuthFiles(p *policy.Policy) []Finding {
	var findings []Finding
	for _, name := range slices.Sorted(maps.Keys(p.Backends())) {
		mode, settings, err := p.ProfileNetwork(name)
		if err != nil {
			continue
		}
		subject := "proxy of profile " + name
		credentials, err := admission.ReadProxyAuth(mode, &settings)
		if err != nil {
			findings = append(findings, fromMessage(subject, Problem, err.Error()))
		} else if credentials != "" {
			findings = append(findings, passed(subject, settings.ProxyAuthFile))
		}
	}
	return findings
}
