package policy_test

import (
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// expandBraces turns a.{b,c} into a.b and a.c.
func expandBraces(pattern string) []string {
	before, rest, found := strings.Cut(pattern, "{")
	if !found {
		return []string{pattern}
	}
	choices, after, _ := strings.Cut(rest, "}")
	var names []string
	for choice := range strings.SplitSeq(choices, ",") {
		names = append(names, expandBraces(before+choice+after)...)
	}
	return names
}

// documentedFields returns checked, refused or harmless for each field in the reference.
func documentedFields(t *testing.T) map[string]string {
	page, err := os.ReadFile("../docs/spec-fields.md")
	require.NoError(t, err)
	status := map[string]string{}
	tableRow := regexp.MustCompile("(?m)^\\| `(.+)` \\| (checked|refused|harmless) \\| .+ \\|$")
	for _, row := range tableRow.FindAllStringSubmatch(string(page), -1) {
		for pattern := range strings.SplitSeq(row[1], "`, `") {
			for _, field := range expandBraces(pattern) {
				require.NotContains(t, status, field, "it has two rows")
				status[field] = row[2]
			}
		}
	}
	return status
}

// fieldsOf returns the paths in JSON of a type's leaves. A block that is refused whole is one leaf.
func fieldsOf(at string, typ reflect.Type, status map[string]string) []string {
	for slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Slice, reflect.Map}, typ.Kind()) {
		typ = typ.Elem()
	}
	if typ.Kind() != reflect.Struct || status[at] == "refused" {
		return []string{at}
	}
	var leaves []string
	for field := range typ.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name == "" && !field.Anonymous {
			name = field.Name
		}
		leaves = append(leaves, fieldsOf(strings.Trim(at+"."+name, "."), field.Type, status)...)
	}
	return leaves
}

func TestEveryFieldOfTheSpecIsAccountedFor(t *testing.T) {
	status := documentedFields(t)
	shown := map[string]bool{}
	for _, c := range fieldCases() {
		shown[c.field] = true
	}
	for _, field := range fieldsOf("", reflect.TypeFor[specs.Spec](), status) {
		if assert.NotEmpty(t, status[field], "check %s, refuse it, or say in docs/spec-fields.md why it is harmless", field) {
			assert.Equal(t, status[field] != "harmless", shown[field], "%s is %s, and fieldCases must agree", field,
				status[field])
		}
		delete(status, field)
	}
	assert.Empty(t, status, "the spec has no such fields")
}

// A fieldCase shows that one field alone decides a verdict.
type fieldCase struct {
	field string
	// patch is merged into an ordinary spec, with good and then bad in place of its $. Its lists are added to the spec's.
	patch, good, bad string
	// want is the check that refuses bad, or the start of the change that is recorded for it.
	want    string
	profile string
}

func fieldCases() []fieldCase {
	const (
		memory     = "limits.memory = '64MiB'"
		secondProc = "waive = ['mount.proc']"
		cpus       = "limits.cpus = 1"
		narrow     = "narrowed the seccomp profile"
	)
	inProcess := func(s string) string { return `{"process":{` + s + `}}` }
	inLinux := func(s string) string { return `{"linux":{` + s + `}}` }
	inResources := func(s string) string { return inLinux(`"resources":{` + s + `}`) }
	inSeccomp := func(s string) string {
		return inLinux(`"seccomp":{"defaultAction":"SCMP_ACT_ERRNO","syscalls":[{` + s + `}]}`)
	}
	cloneIf := func(s string) string {
		return inSeccomp(`"names":["clone"],"action":"SCMP_ACT_ALLOW","args":[{` + s + `}]`)
	}
	cases := []fieldCase{
		{"root.path", `{"root":{"path":$}}`, `"/srv/root"`, `"/"`, "rootfs.protected", ""},
		{"annotations", `{"annotations":{$:"x"}}`, `"nerdctl/name"`, `"run.oci.handler"`, "annotation.backend", ""},
		{"mounts.source", `{"mounts":[{"type":"bind","destination":"/mnt","source":$}]}`,
			`"/srv"`, `"/etc"`, "mount.protected", ""},
		{"mounts.destination", `{"mounts":[{"type":"tmpfs","destination":$}]}`, `"/mnt"`, `"/proc/sys"`, "mount.proc", ""},
		{"mounts.type", `{"mounts":[{"destination":"/mnt","type":$}]}`, `"tmpfs"`, `"debugfs"`, "mount.type", ""},
		{"mounts.options", `{"mounts":[{"type":"proc","destination":"/proc","options":[$]}]}`,
			`"hidepid=2"`, `"pidns=/proc/1/ns/pid"`, "mount.option", secondProc},
		{"mounts.options", `{"mounts":[{"type":"proc","destination":"/proc","options":[$]}]}`,
			`"gid=5"`, `"gid=5,pidns=/x"`, "mount.option", secondProc},
		{"mounts.options", `{"mounts":[{"type":"cgroup2","destination":"/mnt","options":["ro",$]}]}`,
			`"relatime"`, `"nsdelegate"`, "mount.option", ""},
		{"windows", `{"windows":$}`, `{}`, `{"layerFolders":["C:"]}`, "spec.unsupported", ""},
		{"solaris", `{"solaris":$}`, `{}`, `{"limitpriv":"all"}`, "spec.unsupported", ""},
		{"zos", `{"zos":$}`, `{}`, `{"namespaces":[{"type":"pid"}]}`, "spec.unsupported", ""},
		{"freebsd", `{"freebsd":$}`, `{}`, `{"jail":{}}`, "spec.unsupported", ""},
		{"vm", `{"vm":$}`, `{}`, `{"hypervisor":{"path":"/srv/qemu"}}`, "spec.unsupported", ""},

		{"process.args", inProcess(`"args":[$]`), `"/bin/sh"`, `"/proc/self/exe"`, "process.program", ""},
		{"process.env", inProcess(`"env":[$]`), `"PATH=/bin"`, `"PATH=/proc/self/fd/7"`, "process.program", ""},
		{"process.cwd", inProcess(`"cwd":$`), `"/tmp"`, `"/proc/self/fd/7"`, "process.cwd", ""},
		{"process.noNewPrivileges", inProcess(`"noNewPrivileges":$`),
			`true`, `false`, "set no new privileges", "traits = ['generated-code']"},
		{"process.apparmorProfile", inProcess(`"apparmorProfile":$`), `"default"`, `"unconfined"`, "exec.privilege", ""},
		{"process.selinuxLabel", inProcess(`"selinuxLabel":$`), `"u:r:container_t"`, `"u:r:spc_t"`, "exec.privilege", ""},
		{"process.scheduler.policy", inProcess(`"scheduler":{"policy":$}`),
			`"SCHED_BATCH"`, `"SCHED_FIFO"`, "resource.priority", cpus},
		{"process.scheduler.policy", inProcess(`"scheduler":{"policy":$}`),
			`"SCHED_IDLE"`, `"SCHED_DEADLINE"`, "resource.priority", ""},
		{"process.scheduler.policy", inProcess(`"scheduler":{"nice":-5,"policy":$}`),
			`"SCHED_OTHER"`, `"SCHED_RR"`, "resource.priority", cpus + "\ncapabilities.allow = ['SYS_NICE']"},
		{"process.scheduler.nice", inProcess(`"scheduler":{"policy":"SCHED_OTHER","nice":$}`),
			`10`, `-1`, "resource.priority", ""},
		{"process.scheduler.flags", inProcess(`"scheduler":{"policy":"SCHED_OTHER","flags":[$]}`),
			`"SCHED_FLAG_RESET_ON_FORK"`, `"SCHED_FLAG_UTIL_CLAMP_MIN"`, "resource.priority", ""},
		{"process.ioPriority.class", inProcess(`"ioPriority":{"class":$}`),
			`"IOPRIO_CLASS_BE"`, `"IOPRIO_CLASS_RT"`, "resource.priority", ""},
		{"process.ioPriority.priority", inProcess(`"ioPriority":{"class":"IOPRIO_CLASS_BE","priority":$}`),
			`7`, `8192`, "resource.priority", ""},
		{"process.rlimits.type", inProcess(`"rlimits":[{"hard":99,"type":$}]`),
			`"RLIMIT_MEMLOCK"`, `"RLIMIT_RTPRIO"`, "resource.priority", ""},
		{"process.rlimits.hard", inProcess(`"rlimits":[{"type":"RLIMIT_NICE","hard":$}]`), `20`, `21`, "resource.priority", ""},
		{"process.rlimits.soft", inProcess(`"rlimits":[{"type":"RLIMIT_RTPRIO","soft":$}]`), `0`, `1`, "resource.priority", ""},
		{"process.oomScoreAdj", inProcess(`"oomScoreAdj":$`), `-998`, `-1000`, "resource.oom", ""},

		{"linux.namespaces.type", inLinux(`"namespaces":[{"type":$}]`), `"cgroup"`, `"pid"`, "spec.invalid", ""},
		{"linux.namespaces.path", inLinux(`"namespaces":[{"type":"cgroup","path":$}]`),
			`""`, `"/run/other"`, "namespace.join", onRunc},
		{"linux.sysctl", inLinux(`"sysctl":{$:"1"}`), `"net.ipv4.ip_forward"`, `"kernel.core_pattern"`, "sysctl.host", ""},
		{"linux.cgroupsPath", inLinux(`"cgroupsPath":$`), `"/default/ID"`, `"/"`, "cgroup.path", ""},
		{"linux.devices.path", inLinux(`"devices":[{"type":"c","major":195,"path":$}]`),
			`"/dev/nvidia0"`, `"/dev/other"`, "device.host", "gpu = true"},
		{"linux.devices.type", inLinux(`"devices":[{"path":"/dev/zero","major":1,"minor":5,"type":$}]`),
			`"c"`, `"b"`, "device.host", ""},
		{"linux.devices.major", inLinux(`"devices":[{"path":"/dev/zero","type":"c","minor":5,"major":$}]`),
			`1`, `4`, "device.host", ""},
		{"linux.devices.minor", inLinux(`"devices":[{"path":"/dev/zero","type":"c","major":1,"minor":$}]`),
			`5`, `1`, "device.host", ""},
		{"linux.netDevices.name", inLinux(`"netDevices":$`), `{}`, `{"eth1":{"name":"net0"}}`, "device.host", ""},
		{"linux.rootfsPropagation", inLinux(`"rootfsPropagation":$`), `"rslave"`, `"rshared"`, "mount.propagation", ""},
		{"linux.maskedPaths", inLinux(`"maskedPaths":[$]`), `"/etc/secret"`, `"/link/../proc/kcore"`, "spec.invalid", ""},
		{"linux.readonlyPaths", inLinux(`"readonlyPaths":[$]`), `"/etc"`, `"etc"`, "spec.invalid", onRunc},
		{"linux.mountLabel", inLinux(`"mountLabel":$`),
			`"u:object_r:container_file_t:s0:c1,c2"`, `"x\",pidns=/x"`, "spec.invalid", ""},
		{"linux.seccomp.defaultAction", inLinux(`"seccomp":{"defaultAction":$}`),
			`"SCMP_ACT_KILL"`, `"SCMP_ACT_LOG"`, narrow, onRunc},
		{"linux.seccomp.syscalls.names", inSeccomp(`"action":"SCMP_ACT_ALLOW","names":[$]`),
			`"read"`, `"keyctl"`, narrow, onRunc},
		{"linux.seccomp.syscalls.action", inSeccomp(`"names":["keyctl"],"action":$`),
			`"SCMP_ACT_TRAP"`, `"SCMP_ACT_TRACE"`, narrow, onRunc},
		{"linux.seccomp.syscalls.args.index", cloneIf(`"op":"SCMP_CMP_EQ","value":17,"index":$`), `0`, `1`, narrow, onRunc},
		{"linux.seccomp.syscalls.args.value", cloneIf(`"op":"SCMP_CMP_EQ","value":$`), `17`, `268435456`, narrow, onRunc},
		{"linux.seccomp.syscalls.args.valueTwo", cloneIf(`"op":"SCMP_CMP_MASKED_EQ","value":2114060288,"valueTwo":$`),
			`0`, `268435456`, narrow, onRunc},
		{"linux.seccomp.syscalls.args.op", cloneIf(`"value":17,"op":$`),
			`"SCMP_CMP_EQ"`, `"SCMP_CMP_GE"`, "harden.seccomp", onRunc},
		{"linux.seccomp.defaultErrnoRet", inLinux(`"seccomp":{"defaultAction":"SCMP_ACT_ERRNO","defaultErrnoRet":$}`),
			`38`, `0`, "seccomp.errno", ""},
		{"linux.seccomp.syscalls.errnoRet", inSeccomp(`"names":["capset"],"action":"SCMP_ACT_ERRNO","errnoRet":$`),
			`22`, `65536`, "seccomp.errno", ""},
		{"linux.seccomp.syscalls.errnoRet", inSeccomp(`"names":["prctl"],"action":"SCMP_ACT_ERRNO","errnoRet":$`),
			`1`, `22`, "seccomp.errno", ""},
		{"linux.seccomp.listenerPath", inLinux(`"seccomp":{"listenerPath":$}`),
			`""`, `"/run/agent.sock"`, "seccomp.listener", ""},
		{"linux.intelRdt.closID", inLinux(`"intelRdt":{"closID":$}`), `"gold"`, `"/"`, "resource.rdt", ""},
		{"linux.intelRdt.schemata", inLinux(`"intelRdt":{"closID":"gold","schemata":$}`),
			`[]`, `["L3:0=f"]`, "resource.rdt", ""},
		{"linux.intelRdt.l3CacheSchema", inLinux(`"intelRdt":{"closID":"gold","l3CacheSchema":$}`),
			`""`, `"L3:0=f"`, "resource.rdt", ""},
		{"linux.intelRdt.memBwSchema", inLinux(`"intelRdt":{"closID":"gold","memBwSchema":$}`),
			`""`, `"MB:0=20"`, "resource.rdt", ""},
		{"linux.intelRdt.enableMonitoring", inLinux(`"intelRdt":{"closID":"gold","enableMonitoring":$}`),
			`false`, `true`, "resource.rdt", ""},
		{"linux.personality.flags", inLinux(`"personality":{"domain":"LINUX32","flags":$}`),
			`[]`, `["ADDR_NO_RANDOMIZE"]`, "spec.unsupported", ""},

		{"linux.resources.devices.allow", inResources(`"devices":[{"access":"rwm","allow":$}]`),
			`false`, `true`, "device.rule", ""},
		{"linux.resources.devices.type", inResources(`"devices":[{"allow":true,"major":1,"minor":3,"type":$}]`),
			`"c"`, `"b"`, "device.rule", ""},
		{"linux.resources.devices.major", inResources(`"devices":[{"allow":true,"type":"c","minor":3,"major":$}]`),
			`1`, `4`, "device.rule", ""},
		{"linux.resources.devices.minor", inResources(`"devices":[{"allow":true,"type":"c","major":1,"minor":$}]`),
			`3`, `1`, "device.rule", ""},
		{"linux.resources.devices.access", inResources(`"devices":[{"allow":true,"access":$}]`),
			`"m"`, `"r"`, "device.rule", ""},
		{"linux.resources.memory.limit", inResources(`"memory":{"swap":9000000,"limit":$}`),
			`9000000`, `-1`, "limited memory", memory},
		{"linux.resources.memory.swap", inResources(`"memory":{"limit":9000000,"swap":$}`),
			`9000000`, `-1`, "limited memory", memory},
		{"linux.resources.memory.reservation", inResources(`"memory":{"limit":9000000,"swap":9000000,"reservation":$}`),
			`8000000`, `90000000`, "limited the memory reservation", memory},
		{"linux.resources.memory.disableOOMKiller", inResources(`"memory":{"disableOOMKiller":$}`),
			`false`, `true`, "left the OOM killer on", memory},
		{"linux.resources.cpu.quota", inResources(`"cpu":{"quota":$}`), `50000`, `-1`, "limited cpus", cpus},
		{"linux.resources.cpu.period", inResources(`"cpu":{"quota":50000,"period":$}`), `100000`, `1000`, "limited cpus", cpus},
		{"linux.resources.cpu.burst", inResources(`"cpu":{"burst":$}`), `0`, `50000`, "dropped the CPU burst", cpus},
		{"linux.resources.cpu.realtimeRuntime", inResources(`"cpu":{"realtimeRuntime":$}`),
			`0`, `950000`, "resource.priority", ""},
		{"linux.resources.pids.limit", inResources(`"pids":{"limit":$}`), `10`, `-1`, "limited pids", "limits.pids = 50"},
		{"linux.resources.hugepageLimits.pageSize", inResources(`"hugepageLimits":[{"pageSize":$}]`),
			`"2MB"`, `"/../memory"`, "spec.invalid", ""},
		{"linux.resources.network.classID", inResources(`"network":{"classID":$}`), `0`, `65537`, "cgroup.setting", ""},
		{"linux.resources.network.priorities.name", inResources(`"network":{"priorities":$}`),
			`[]`, `[{"name":"eth0"}]`, "cgroup.setting", ""},
		{"linux.resources.network.priorities.priority", inResources(`"network":{"priorities":$}`),
			`[]`, `[{"priority":7}]`, "cgroup.setting", ""},
		{"linux.resources.unified", inResources(`"unified":{$:"1"}`),
			`"memory.oom.group"`, `"cgroup.procs"`, "cgroup.setting", ""},
		{"linux.resources.unified", inResources(`"unified":{$:"1"}`),
			`"cpuset.cpus"`, `"cpuset.cpus.partition"`, "cgroup.setting", ""},
		{"linux.resources.unified", inResources(`"unified":{$:"1"}`),
			`"hugetlb.2MB.max"`, `"hugetlb./../pids.max"`, "cgroup.setting", ""},
		{"linux.resources.unified", inResources(`"unified":{$:"1"}`),
			`"cpu.weight"`, `"cpu.max.burst"`, "dropped the cgroup setting", cpus},
	}
	for _, set := range []string{"bounding", "effective", "inheritable", "permitted", "ambient"} {
		cases = append(cases, fieldCase{"process.capabilities." + set, inProcess(`"capabilities":{"` + set + `":[$]}`),
			`"CAP_CHOWN"`, `"CAP_SYS_MODULE"`, "capability.dangerous", ""})
	}
	for _, stage := range []string{"prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"} {
		inHook := func(s string) string { return `{"hooks":{"` + stage + `":[{` + s + `}]}}` }
		const allowed = onRunc + "\nhooks.allow = ['/opt/hook']"
		cases = append(cases,
			fieldCase{"hooks." + stage + ".path", inHook(`"path":$`), `"/opt/hook"`, `"/bin/sh"`, "hook.program", allowed},
			fieldCase{"hooks." + stage + ".env", inHook(`"path":"/opt/hook","env":[$]`), `"A=b"`, `"LD_PRELOAD=/a.so"`,
				"hook.environment", allowed})
		if stage != "startContainer" {
			cases = append(cases, fieldCase{"hooks." + stage + ".args",
				inHook(`"path":"/usr/bin/nerdctl","args":["nerdctl",$,"oci-hook","x"]`),
				`"internal"`, `"run"`, "hook.program", onRunc})
		}
	}
	return cases
}

// patched merges JSON into a spec. It adds to the spec's lists, but replaces the process's arguments.
func patched(t *testing.T, patch string) change {
	var merge func(into, from map[string]any)
	merge = func(into, from map[string]any) {
		for key, value := range from {
			switch old := into[key].(type) {
			case map[string]any:
				merge(old, value.(map[string]any))
			case []any:
				if key == "args" {
					old = nil
				}
				into[key] = append(old, value.([]any)...)
			default:
				into[key] = value
			}
		}
	}
	return func(r *policy.Request) {
		var spec, changes map[string]any
		require.NoError(t, json.Unmarshal(marshal(t, r.Spec), &spec))
		require.NoError(t, json.Unmarshal([]byte(strings.ReplaceAll(patch, "/ID", "/"+r.ID)), &changes), patch)
		merge(spec, changes)
		r.Spec = &specs.Spec{}
		require.NoError(t, json.Unmarshal(marshal(t, spec), r.Spec))
	}
}

func marshal[T any](t *testing.T, v T) []byte {
	data, err := json.Marshal(v)
	require.NoError(t, err)
	return data
}

// outcomes returns the checks that refuse, or else the changes.
func outcomes(v policy.Verdict) string {
	if !v.Admitted() {
		return "refused " + strings.Join(checksOf(v.Violations), " ")
	}
	return "admitted " + strings.Join(v.Changes, "; ")
}

func TestEachCheckedFieldDecidesTheVerdict(t *testing.T) {
	for _, c := range fieldCases() {
		t.Run(c.field, func(t *testing.T) {
			p := withProfile(t, c.profile)
			with := func(value string) change { return patched(t, strings.Replace(c.patch, "$", value, 1)) }
			good := admit(t, p, "ctr-plain", with(c.good))
			require.Empty(t, good.Violations)
			require.NotContains(t, outcomes(good.Verdict), c.want)
			bad := admit(t, p, "ctr-plain", with(c.bad))
			if c.want != "exec.privilege" {
				require.Contains(t, outcomes(bad.Verdict), c.want)
			}
			for _, v := range bad.Violations {
				assert.Regexp(t, `^[^"%]+; [^"%]+$`, v.Message, "a value and a fix")
			}

			// An exec and an update must not get what a create cannot.
			followUp := func(value string) (policy.Verdict, bool) {
				r := request(t, "ctr-plain")
				with(value)(r)
				switch {
				case strings.HasPrefix(c.field, "process."):
					_, verdict := good.AdmitExec(&policy.ExecRequest{Process: r.Spec.Process})
					return verdict, true
				case strings.HasPrefix(c.field, "linux.resources."):
					_, verdict := good.AdmitUpdate(r.Spec.Linux.Resources)
					return verdict, true
				}
				return policy.Verdict{}, false
			}
			verdict, applies := followUp(c.good)
			if applies {
				assert.Empty(t, verdict.Violations)
				verdict, _ = followUp(c.bad)
				assert.Regexp(t, regexp.QuoteMeta(c.want)+"|refused (exec.privilege|limits.ceiling)", outcomes(verdict))
			}
		})
	}
}

func TestWhatOrdinaryFlagsAskForIsPassedOn(t *testing.T) {
	asked := patched(t, `{"hostname":"h",
		"process":{"oomScoreAdj":-998,"rlimits":[{"type":"RLIMIT_MEMLOCK","hard":1e12,"soft":1e12}]},
		"linux":{"intelRdt":{"closID":"gold"},"personality":{"domain":"LINUX32"},"resources":{
			"memory":{"disableOOMKiller":true,"swappiness":0},
			"cpu":{"shares":2,"burst":1000,"cpus":"0","realtimeRuntime":0,"realtimePeriod":0},
			"blockIO":{"weight":300,"throttleReadBpsDevice":[{"major":8,"minor":0,"rate":1000}]},
			"hugepageLimits":[{"pageSize":"2MB","limit":0},{"pageSize":"1GB","limit":0},{"pageSize":"64KB","limit":0}],
			"unified":{"memory.oom.group":"1","memory.swap.max":"0","memory.min":"1","memory.low":"1","memory.high":"max"}}}}`)
	r := request(t, "ctr-plain")
	asked(r)
	for _, backend := range backendNames {
		d := withProfile(t, fmt.Sprintf("backends = [%q]", backend)).Admit(r)
		require.Empty(t, d.Violations, backend)
		assert.Equal(t, r.Spec.Process, d.Spec.Process)
		assert.Equal(t, r.Spec.Linux.Resources, d.Spec.Linux.Resources)
	}

	realtime := patched(t, `{"process":{"scheduler":{"policy":"SCHED_FIFO","priority":1}},
		"linux":{"resources":{"cpu":{"realtimeRuntime":9}}}}`)
	assert.Empty(t, admit(t, withProfile(t, "capabilities.allow = ['SYS_NICE']"), "ctr-plain", realtime).Violations)
}
