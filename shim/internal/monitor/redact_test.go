package monitor

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

func newRedactor(env ...string) *redactor {
	r := &redactor{}
	r.addEnv(env)
	return r
}

func numberedVariables(from, count int) (env []string) {
	for i := from; i < from+count; i++ {
		env = append(env, fmt.Sprintf("V%d=value-%d-end", i, i))
	}
	return env
}

func TestAReplacementIsNotSearchedAgain(t *testing.T) {
	// The other values are substrings of the redaction marker, so searching a replacement again would find them.
	env := []string{"FIRST=aaaaaaaaaaaa"}
	doubled := redacted + redacted
	for start := range len(redacted) {
		for end := start + minValueLen; end <= len(doubled); end++ {
			env = append(env, "V="+doubled[start:end])
		}
	}
	args := []string{"echo", strings.Repeat("a", 1200), "end"}
	assert.Equal(t, []string{"echo", redacted, "end"}, newRedactor(env...).args(args))
}

func TestEveryValueIsRedactedHoweverManyCameBefore(t *testing.T) {
	r := newRedactor(numberedVariables(0, 1100)...)
	for exec := range 1000 {
		r.addEnv(numberedVariables(1100+exec*50, 50))
	}
	r.addEnv([]string{"TOKEN=hunter2-last\n", "PHRASE=correct horse"})

	args := []string{"value-0-end", "value-51099-end", "xhunter2-last", "correct", "horse", "value-51100-end"}
	want := []string{redacted, redacted, "x" + redacted, redacted, redacted, "value-51100-end"}
	assert.Equal(t, want, r.args(args))
}

func TestTooManyValuesRedactsEverything(t *testing.T) {
	r := newRedactor(numberedVariables(0, maxValues)...)
	r.addEnv(numberedVariables(0, 10)) // Repeated values do not count against the limit.
	event := backends.Event{Kind: policy.EventExec, File: "/bin/echo", Args: []string{"echo", "hunter2-last"}}
	assert.Equal(t, event.Args, r.record(event).Args)
	r.addEnv([]string{"TOKEN=hunter2-last"})
	record := r.record(event)
	assert.Equal(t, []string{redacted, redacted}, record.Args)
	assert.Equal(t, detailTooManyValues, record.Detail)
	assert.Len(t, r.values.lengths, maxValues)
}

// With an alphabet of two letters, the values often occur in the text and overlap one another.
func TestValuesAreFoundWhereAPlainSearchFindsThem(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	letters := func(size int) string {
		text := make([]byte, size)
		for i := range text {
			text[i] = "ab"[random.IntN(2)]
		}
		return string(text)
	}
	for range 300 {
		r, text := &redactor{}, letters(200)
		want := make(secretMask, len(text))
		for range 8 {
			value := letters(minValueLen + random.IntN(4))
			r.addEnv([]string{"V=" + value})
			for i := range text {
				if strings.HasPrefix(text[i:], value) {
					want.hide(i, i+len(value))
				}
			}
		}
		require.Equal(t, want, r.findSecrets([]string{text}))
	}
}

// In these command lines, | separates the arguments, and « and » enclose what must be redacted.
var credentials = []string{
	"curl|-H|Authorization: Bearer «c4n4ry»|https://example.test",
	"curl|-H|authorization:basic «dXNlcjpwYXNz»",
	"curl|-H|Proxy-Authorization: Negotiate «abc»",
	"curl|-H|Authorization: token «canary»",
	"curl|-H|Authorization: SSWS «00c4n4ry»",
	"curl|-H|Authorization: «c4n4ry-raw»|next",
	"curl|-H|Authorization:|Bearer|«canary»|next",
	`curl|-H|Authorization: Digest «username="u", response="abc"»`,
	`sh|-c|curl -H "Authorization: Bearer «a.b-c»" -o out; ls`,
	`python3|-c|get(url, headers={'Authorization': 'Bearer «canary»'})`,
	"git|-c|http.extraHeader=Authorization: Basic «dXNlcg==»|fetch",
	"tool|Bearer «0123456789abcdef»",
	"curl|-H|X-Api-Key: «c4n4ry»|-H|x-goog-api-key:«c4n4ry»|-H|PRIVATE-TOKEN: «c4n4ry»|-H|apikey: «c4n4ry»",
	"curl|-H|Cookie: «session=abc; theme=dark»|url",
	"curl|-s|-u|me:«pass»|url",
	"sh|-c|curl --user 'me:«pass»' url",
	"git|clone|https://me:«p@ss»@example.test/repo",
	"git|clone|https://«0123456789abcdef01234567»@example.test/repo",
	"psql|postgres://app:«pass»@db:5432/app",
	"wget|https://example.test/?a=1&access_token=«abc»&b=2&X-Amz-Signature=«f00»",
	"mysql|--password=«a&b;c»|db",
	"tool|--api-key|«two words»|--client-secret|«x»|run",
	"env|AWS_SECRET_ACCESS_KEY=«abc/def»|DB_PASSWORD=«$2b$10$abc»|run",
	`sh|-c|export GITHUB_TOKEN="«a b»"; login --password '«c d»' now`,
	`curl|-d|{"user":"me","password": "«a b»","apiKey":"«k»"}`,
	"npm|config|set|//registry.test/:_authToken=«abc»",
	"echo|«ghp_" + strings.Repeat("aB3", 12) + "»|«github_pat_" + strings.Repeat("a_B3", 20) + "»",
	"echo|«sk-ant-api03-" + strings.Repeat("aB3-", 12) + "»|«sk_live_" + strings.Repeat("aB3", 8) + "»",
	"echo|«sk-" + strings.Repeat("a1", 16) + "»|«AKIA" + strings.Repeat("A2", 8) +
		"»|«AIza" + strings.Repeat("aB3_-", 7) + "»",
	"echo|«xoxb-1234-5678-" + strings.Repeat("aB3", 8) + "»|«glpat-" + strings.Repeat("aB3x", 5) + "»",
	"echo|«npm_" + strings.Repeat("aB3", 12) + "»|«hf_" + strings.Repeat("aB", 17) + "»",
	"echo|«eyJhbGciOiJub25lIn0.eyJzdWIiOiJjYW5hcnkifQ.c2ln»",
	"git|clone|https://«0123456789abcdef0123»:«x-oauth-basic»@example.test/repo",
	"git|clone|https://«0123456789abcdef0123»:@example.test/repo",
	`curl|-H|Cookie: «a="one"; sid=two»|url`,
	"curl|-H|X-Api-Key: «correcthorse»|url",
	"env|DB_PASSWORD=«one two words»|run",
	"aws|configure|set|aws_secret_access_key|«canary»",
	"npm|config|set|//registry.test/:_authToken|«canary»",
	"echo|-----BEGIN OPENSSH PRIVATE KEY-----«\nY2FuYXJ5\n»-----END OPENSSH PRIVATE KEY-----|next",
}

func TestCommonCredentialsAreRedactedByDefault(t *testing.T) {
	secret := regexp.MustCompile(`«[^»]*»`)
	for _, line := range credentials {
		args := strings.Split(strings.NewReplacer("«", "", "»", "").Replace(line), "|")
		want := secret.ReplaceAllString(line, redacted)
		assert.Equal(t, want, strings.Join(newRedactor().args(args), "|"))
	}
}

func TestOrdinaryCommandLinesStayAsTheyAre(t *testing.T) {
	for _, line := range []string{
		"git|commit|-m|authorization: check permissions first",
		"git|commit|-m|Add bearer authentication. cookie: handle expiry. Refresh the token: it expires",
		"git|checkout|0123456789abcdef0123456789abcdef01234567",
		"git|clone|ssh://git@example.test:22/repo",
		"git|clone|git@example.test:me/token-bucket.git",
		"docker|run|-u|1000:1000|registry.test:5000/app@sha256:" + strings.Repeat("ab", 32),
		"docker|login|--password-stdin|registry.test",
		"docker|build|--secret|id=npm,src=.npmrc|.",
		"psql|--no-password|app",
		"mysql|--password|--host|db",
		"llm|--max-tokens|100|--tokenizer=gpt2|--token-file|/run/token|--use-token=false",
		"pip|install|scikit-learn|flask-sqlalchemy-extensions|sk-video-tools-for-python3",
		"cat|/srv/task-0123456789abcdef0123/disk-0123456789abcdef0123|/usr/share/zoneinfo/Asia/Tokyo",
		"grep|-rn|Authorization:|src",
		"sort|--key=2|-u|a:b",
		"kubectl|get|secret|my-secret|-o|yaml",
		"openssl|req|-key|server.key|-out|server.csr",
		"curl|-fsSL|https://example.test:8443/@scope/name?page=2|-o|out",
		`sh|-c|curl -H "Authorization: Bearer $TOKEN" url; TOKEN=$(cat file) run --token "${TOKEN}"`,
		"env|npm_config_cache=/tmp/cache|passwd|root",
	} {
		assert.Equal(t, line, strings.Join(newRedactor().args(strings.Split(line, "|")), "|"))
	}
}

func TestASecretThatSpansTheTruncationPointIsRedacted(t *testing.T) {
	// Each secret contains a Z near its start, and nothing else does.
	value := "Z" + strings.Repeat("q", 20_000)
	r := newRedactor("LONG="+value, "SHORT=Zhunter2")
	r.patterns = []*regexp.Regexp{regexp.MustCompile(`Z\d{40}end`)}
	for _, secret := range []string{
		value,
		"Zhunter2",
		"Z" + strings.Repeat("7", 40) + "end",
		"ghp_Z" + strings.Repeat("a", 35),
		"https://me:Z" + strings.Repeat("p", 3000) + "@host",
		"Authorization: Bearer Z" + strings.Repeat("t", 100_000),
	} {
		for before := maxText - 40; before <= maxText+1; before++ {
			text := strings.Repeat("/", before) + secret
			record := r.record(backends.Event{Kind: policy.EventExec, File: text, Args: []string{text, "x"}})
			stored, err := json.Marshal(record.Args)
			require.NoError(t, err)
			require.NotContains(t, string(stored)+r.path(text), "Z")
		}
	}
}

func TestPathsAreRedactedLikeArguments(t *testing.T) {
	r := newRedactor("KEY=hunter2")
	r.patterns = []*regexp.Regexp{regexp.MustCompile(`case-\d+`)}
	path := "/hunter2/case-12/ghp_" + strings.Repeat("aB3", 12) + ".txt"
	want := "/[redacted]/[redacted]/[redacted].txt"
	record := r.record(backends.Event{Kind: policy.EventExec, File: path, Resolved: "/real" + path, Cwd: path})
	assert.Equal(t, []string{want, "/real" + want, want}, []string{record.Program, record.Resolved, record.Cwd})
	assert.Equal(t, want, r.record(backends.Event{Kind: policy.EventWrite, File: path}).Path)
}

// FuzzRedact checks that no argument keeps an environment value, and that the arguments stay within maxText.
func FuzzRedact(f *testing.F) {
	for _, line := range credentials {
		f.Add("hunter2", line)
	}
	f.Add("ababab", strings.Repeat("ababab.|", 2000))
	f.Fuzz(func(t *testing.T, value, line string) {
		// A value cannot be looked for if it may be part of the redaction marker or of the truncation marker.
		checkable := len(value) >= minValueLen && !strings.ContainsAny(value, "[].\x00") &&
			!strings.Contains(redacted, value)
		size := 0
		for _, arg := range newRedactor("V=" + value).args(strings.Split(line, "|")) {
			size += len(arg)
			if checkable {
				require.NotContains(t, arg, value)
			}
		}
		require.LessOrEqual(t, size, maxText+len(redacted+"......"))
	})
}

// BenchmarkRedact measures a typical event, and the most expensive ones that a workload can construct.
func BenchmarkRedact(b *testing.B) {
	var nearMisses []string
	for size := minValueLen; size < maxPrefixLen; size++ {
		nearMisses = append(nearMisses, "V="+strings.Repeat("a", size)+"b")
	}
	var keywords string
	for _, d := range slices.Concat(prefixDetectors, unboundedDetectors) {
		keywords += d.keywords[0] + " "
	}
	compile := strings.Fields("gcc -O2 -Wall -I/usr/include -c src/main.c -o build/main.o")

	for name, c := range map[string]struct {
		env  []string
		args []string
	}{
		"everyday":      {numberedVariables(0, 50), compile},
		"many values":   {numberedVariables(0, maxValues), []string{strings.Repeat("value-1", 20_000)}},
		"near misses":   {nearMisses, []string{strings.Repeat("a", 128<<10)}},
		"every keyword": {nil, []string{strings.Repeat(keywords, 1000)}},
	} {
		b.Run(name, func(b *testing.B) {
			r := newRedactor(c.env...)
			for b.Loop() {
				r.record(backends.Event{Kind: policy.EventExec, File: "/usr/bin/gcc", Cwd: "/work", Args: c.args})
			}
		})
	}
}
