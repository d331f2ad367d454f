package trust

import (
	"maps"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"software.sslmate.com/src/go-pkcs12"
)

func TestJavaKeepsTheRootsThatItHad(t *testing.T) {
	jks := jksOf(t, "jks", "changeit")
	for name, tc := range map[string]struct {
		files files
		env   []string
		want  string
	}{
		"no JDK": {want: "system"},
		"Debian's JDK": {want: "jks", files: files{
			"/usr/lib/jvm/java-17/lib/security/cacerts": "-> /etc/ssl/certs/java/cacerts", "/etc/ssl/certs/java/cacerts": jks,
			"/usr/lib/jvm/.java-17.jinfo": "",
		}},
		"Java 8 in JAVA_HOME": {want: "jks", env: []string{"JAVA_HOME=/j"}, files: files{"/j/jre/lib/security/cacerts": jks}},
		"Java 18 in PATH": {want: "plain", env: []string{"PATH=/tools/bin"}, files: files{
			"/tools/bin/java": "-> /j/bin/java", "/j/lib/security/cacerts": pkcs12Of(t, pkcs12.Passwordless, "plain", ""),
		}},
		"two JDKs, one with a jssecacerts": {want: "jks jsse", files: files{
			"/opt/java/a/lib/security/cacerts":     jks,
			"/opt/java/b/lib/security/cacerts":     jksOf(t, "hidden", "changeit"),
			"/opt/java/b/lib/security/jssecacerts": pkcs12Of(t, pkcs12.LegacyRC2, "jsse", "changeit"),
		}},
		"a named JKS file needs no password": {
			want: "own", files: files{"/my certs": jksOf(t, "own", "unknown")},
			env: []string{"JAVA_TOOL_OPTIONS=" + trustStoreOption + `/first ` + trustStoreOption + `"/my certs"`},
		},
		"a named file that is encrypted": {
			want: "own", files: files{"/work/own.p12": pkcs12Of(t, pkcs12.Modern2023, "own", "secret")},
			env: []string{"JAVA_TOOL_OPTIONS=" + trustStoreOption + "own.p12", "JAVA_OPTS=" + passwordOption + "secret"},
		},
		"a named file that is missing": {want: "system", env: []string{"JAVA_TOOL_OPTIONS=" + trustStoreOption + "/nothing"}},
		"a broken cacerts":             {want: "system", files: files{"/opt/java/a/lib/security/cacerts": jks[:40]}},
	} {
		t.Run(name, func(t *testing.T) {
			image := files{debianBundle: pemOf(t, "system")}
			maps.Copy(image, tc.files)
			store := build(t, image.write(t), tc.env...)
			assert.Equal(t, tc.want, store.javaRoots(toolOptions))
			assert.True(t, strings.HasPrefix(store.env[toolOptions], parseEnv(tc.env)[toolOptions]))
			assert.Equal(t, name == "a broken cacerts", len(store.Problems) > 0, "%v", store.Problems)
		})
	}
}

func TestAVariableThatOverridesJavasTrustStoreGetsOneOfItsOwn(t *testing.T) {
	store := build(t, files{"/own": jksOf(t, "own", "changeit")}.write(t),
		"JAVA_OPTS="+trustStoreOption+"/own", "MAVEN_OPTS=-Xmx1g", "GRADLE_OPTS="+trustStoreOption+"$STORE")
	assert.Equal(t, "own", store.javaRoots("JAVA_OPTS"))
	assert.Equal(t, "host", store.javaRoots(toolOptions))
	assert.Equal(t, "-Xmx1g", store.env["MAVEN_OPTS"])
	assert.Equal(t, trustStoreOption+"$STORE", store.env["GRADLE_OPTS"])
}

func TestATrustStoreThatOnlyJavaCanReadIsLeftInUse(t *testing.T) {
	root := files{
		"/locked": pkcs12Of(t, pkcs12.Modern2023, "own", "unknown"),
		"/slow":   pkcs12Of(t, pkcs12.Modern2023.WithIterations(maxIterations/2+1), "own", "changeit"),
	}.write(t)
	for options, problem := range map[string]string{
		trustStoreOption + "/locked": "password incorrect",
		trustStoreOption + "/slow":   "more than 400000 iterations",
		typeOption + "BCFKS":         `the type "BCFKS"`,
	} {
		store := build(t, root, "JAVA_TOOL_OPTIONS="+options)
		assert.Equal(t, options, store.env[toolOptions])
		require.Len(t, store.Problems, 1)
		assert.ErrorContains(t, store.Problems[0], problem)
	}
}

func FuzzKeyStore(f *testing.F) {
	f.Add([]byte(jksOf(f, "root", defaultPassword)))
	f.Add([]byte(pkcs12Of(f, pkcs12.Passwordless, "root", "")))
	for _, encoder := range []*pkcs12.Encoder{pkcs12.LegacyRC2, pkcs12.LegacyDES, pkcs12.Modern2023, pkcs12.Modern2026} {
		f.Add([]byte(pkcs12Of(f, encoder.WithIterations(1), "root", defaultPassword)))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var parser keyStoreParser
		certs, err := parser.parse(data, defaultPassword)
		require.LessOrEqual(t, parser.iterations, maxIterations)
		if err != nil {
			return
		}
		encoded, err := encodeKeyStore(certs)
		require.NoError(t, err)
		again, err := parser.parse(encoded, "")
		require.NoError(t, err)
		require.Equal(t, certs, again)
	})
}
