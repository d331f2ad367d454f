package integration

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func generatedID(n int) string { return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, n))) }

// writeLargeLog writes 1 GiB of monitored events, with a refusal of 14 MB as the first release could write.
// Container 0 has nine in ten records, and 1,000 others share the rest.
func writeLargeLog(b *testing.B) string {
	f := must(os.Create(filepath.Join(b.TempDir(), "audit.jsonl")))
	defer f.Close()
	log := bufio.NewWriterSize(f, mib)
	size, now := 0, time.Now().UTC()
	add := func(id, event, fields string) {
		now = now.Add(1234567 * time.Nanosecond)
		size += must(fmt.Fprintf(log,
			`{"version":1,"time":%q,"event":%q,"namespace":"default","id":%q,"profile":"agent","backend":"runc",%s}`+"\n",
			now.Format(time.RFC3339Nano), event, id, fields))
	}
	var ids []string
	for n := range 1001 {
		ids = append(ids, generatedID(n))
		add(ids[n], "admit", `"request":"create","program":"make","policy":"built-in","egress":"allowlist"`)
	}
	violation := `{"check":"hook.program","message":"` + strings.Repeat("x", 102) + `"}`
	add(ids[0], "refuse", `"request":"exec","violations":[`+strings.Repeat(violation+",", 100_000)+violation+"]")
	for i := 0; size < 1<<30; i++ {
		id := ids[0]
		processFields := fmt.Sprintf(`"pid":%d,"parent":1,"uid":1000`, 2+i/4%30_000)
		if i%10 == 9 {
			id = ids[1+i/10%1000]
		}
		switch i % 4 {
		case 0:
			args := fmt.Sprintf(`["gcc","-O2","-c","src/file%d.c"]`, i)
			add(id, "exec", fmt.Sprintf(`"program":"/usr/bin/gcc",%s,"args":%s,"cwd":"/work"`, processFields, args))
		case 1:
			add(id, "connect", fmt.Sprintf(`"address":"203.0.113.%d","port":443,%s`, i%250, processFields))
		default:
			add(id, "write", fmt.Sprintf(`%s,"path":"/work/build/file%d.o"`, processFields, i))
		}
	}
	require.NoError(b, log.Flush())
	require.NoError(b, f.Sync()) // Otherwise writeback would slow the first iteration.
	return f.Name()
}

// BenchmarkAudit alternates bulkhead audit ID and grep ID on one log, which is in the page cache.
func BenchmarkAudit(b *testing.B) {
	log := writeLargeLog(b)
	ids := map[string]string{"a rare ID": generatedID(500), "the commonest ID": generatedID(0)}
	figures := map[string]samples{}
	note := func(title, name string, value float64) {
		if figures[title] == nil {
			figures[title] = samples{}
		}
		figures[title].add(name, value)
	}
	for b.Loop() {
		for which, id := range ids {
			for name, args := range map[string][]string{
				"grep":         {"grep", id, log},
				"audit":        {binDir + "/bulkhead", "audit", "--file", log, id},
				"audit --json": {binDir + "/bulkhead", "audit", "--file", log, "--json", id},
			} {
				elapsed, cpu, peak := runIntoPipe(b, args)
				note(which+", s", name, elapsed.Seconds())
				note(which+", s of CPU", name, cpu.Seconds())
				note(which+", peak MiB", name, peak)
			}
		}
	}
	for _, which := range []string{"a rare ID", "the commonest ID"} {
		for _, unit := range []string{", s", ", s of CPU", ", peak MiB"} {
			figures[which+unit].show(which+unit, 50, "grep", "audit", "audit --json")
		}
	}
}

// runIntoPipe returns a command's elapsed and CPU time, and its peak memory in MiB.
// The output goes to a pipe because grep would stop at its first match if it wrote to /dev/null.
func runIntoPipe(b *testing.B, args []string) (elapsed, cpu time.Duration, peak float64) {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdout = io.Discard
	began := time.Now()
	require.NoError(b, cmd.Start())
	ended := make(chan error)
	go func() { ended <- cmd.Wait() }()
	for {
		// The peak that wait4(2) gives would include this process's own, from before the exec.
		status := readFile(fmt.Sprintf("/proc/%d/status", cmd.Process.Pid))
		if found := highWaterMark.FindStringSubmatch(status); found != nil {
			peak = must(strconv.ParseFloat(found[1], 64)) / 1024
		}
		select {
		case err := <-ended:
			require.NoError(b, err)
			return time.Since(began), cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime(), peak
		case <-time.After(10 * time.Millisecond):
		}
	}
}

var highWaterMark = regexp.MustCompile(`VmHWM:\s+(\d+)`)
