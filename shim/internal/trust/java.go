package trust

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"syscall"
	"unicode"
)

// Java takes its trust store from a system property alone. A jssecacerts beside each cacerts would spare the line that a
// JVM prints about JAVA_TOOL_OPTIONS, but its mount point would stay in the root as an empty file, and Java in an image
// that is committed from there would trust nothing.

const (
	trustStoreOption = "-Djavax.net.ssl.trustStore="
	passwordOption   = "-Djavax.net.ssl.trustStorePassword=" //nolint:gosec // It is the name of an option.
	typeOption       = "-Djavax.net.ssl.trustStoreType="

	// toolOptions is the variable that every JVM reads first.
	toolOptions     = "JAVA_TOOL_OPTIONS"
	defaultPassword = "changeit"
)

// javaVariables hold options for a JVM. All but the first are read by its launcher or by common scripts, and win.
var javaVariables = []string{
	toolOptions, "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS", "CATALINA_OPTS", "MAVEN_OPTS", "GRADLE_OPTS",
}

// javaHomes are where JDKs usually are. A * stands for any name.
var javaHomes = []string{
	"/usr/lib/jvm/*", "/usr/lib64/jvm/*", "/usr/java/*", "/opt/java/*", "/opt/*jdk*", "/usr/local/*jdk*",
	"~/.sdkman/candidates/java/*",
}

// addJava adds an option that names a trust store to JAVA_TOOL_OPTIONS, and to each variable that would override it.
func (b *builder) addJava() {
	for _, name := range javaVariables {
		options := b.image.env[name]
		if name != toolOptions && lastOption(options, trustStoreOption) == "" {
			continue
		}
		if err := b.addJavaOption(name, options); err != nil {
			b.image.report(fmt.Errorf("%s is left as it is: %w", name, err))
		}
	}
}

func (b *builder) addJavaOption(name, options string) error {
	storeType := strings.ToUpper(b.image.javaOption(options, typeOption))
	if !slices.Contains([]string{"", "JKS", "PKCS12"}, storeType) {
		return fmt.Errorf("its trust store has the type %.200q", storeType)
	}

	var roots []certificate
	if named := lastOption(options, trustStoreOption); named != "" {
		var err error
		roots, err = b.image.keyStore(named, b.image.javaOption(options, passwordOption))
		// Java uses cacerts if the file is missing. A script may yet expand the other variables, though.
		usesDefault := isMissing(err) && name == toolOptions
		if err != nil && !usesDefault {
			return fmt.Errorf("its trust store %.200q cannot be read: %w", named, err)
		}
	}
	if len(roots) == 0 {
		roots = b.image.jdkRoots()
	}
	if len(roots) == 0 {
		// A JDK may be installed later. It would reject the whole store for one root that it cannot parse.
		roots = slices.DeleteFunc(slices.Clone(b.system), isIrregular)
	}

	store, err := encodeKeyStore(b.withCA(roots))
	if err != nil {
		return err
	}
	fileName := name + ".p12"
	if name == toolOptions {
		fileName = "cacerts"
	}
	b.Env.addJavaOption(b.image.env, name, b.addFile(fileName, store))
	return nil
}

func isMissing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func isIrregular(cert certificate) bool {
	_, err := x509.ParseCertificate([]byte(cert.der))
	return err != nil
}

// javaOption returns the value of an option in options, or else in init's arguments or in any other variable.
func (im *image) javaOption(options, prefix string) string {
	value := cmp.Or(lastOption(options, prefix), lastOption(strings.Join(im.init.Args, " "), prefix))
	for _, name := range javaVariables {
		value = cmp.Or(value, lastOption(im.env[name], prefix))
	}
	return value
}

// jdkRoots returns what any of the container's JDKs trusts.
func (im *image) jdkRoots() []certificate {
	var roots []certificate
	seen := map[string]bool{}
	for _, home := range im.jdks() {
		for _, dir := range []string{"/lib/security/", "/jre/lib/security/"} {
			// Java reads cacerts only if there is no jssecacerts.
			for _, name := range []string{"jssecacerts", "cacerts"} {
				resolved, err := im.files.Resolve(im.abs(home + dir + name))
				if err != nil || seen[resolved] {
					break
				}
				certs, err := im.keyStore(resolved, im.javaOption("", passwordOption))
				if isMissing(err) {
					continue
				}
				if err != nil {
					im.report(fmt.Errorf("the key store %.200q cannot be read: %w", resolved, err))
				}
				seen[resolved] = true
				roots = append(roots, certs...)
				break
			}
		}
	}
	return roots
}

// jdks returns the directories that may have a JDK.
func (im *image) jdks() []string {
	var homes []string
	if home := im.env["JAVA_HOME"]; home != "" {
		homes = append(homes, home)
	}
	for _, prefix := range im.prefixes("/usr") {
		if java, err := im.files.Resolve(im.abs(prefix + "/bin/java")); err == nil {
			homes = append(homes, path.Dir(path.Dir(java)))
		}
	}
	for _, pattern := range javaHomes {
		homes = append(homes, im.glob(path.Dir(pattern), path.Base(pattern))...)
	}
	return homes
}

// keyStore returns the trusted certificates in a key store. An empty password stands for the JDK's usual one.
func (im *image) keyStore(p, password string) ([]certificate, error) {
	data, err := im.readUpTo(p, maxStoreSize)
	if err != nil {
		return nil, err
	}
	return im.keyStores.parse(data, cmp.Or(password, defaultPassword))
}

// lastOption returns the value of the last of a JVM's options that has the prefix. As the JVM does, it splits them at
// the spaces outside quotes, and removes the quotes.
func lastOption(options, prefix string) (value string) {
	var word strings.Builder
	var quote rune
	for _, r := range options + " " {
		switch {
		case quote == 0 && (r == '"' || r == '\''):
			quote = r
		case quote != 0 && r == quote:
			quote = 0
		case quote == 0 && unicode.IsSpace(r):
			if rest, found := strings.CutPrefix(word.String(), prefix); found {
				value = rest
			}
			word.Reset()
		default:
			word.WriteRune(r)
		}
	}
	return value
}
