package integration

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
)

const benchKey = "sk-ant-api03-benchmark0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-abcdefghijklAA"

// BenchmarkIntercept compares a sandbox with open egress and the real key to one that has a secret and HTTP rules.
func BenchmarkIntercept(b *testing.B) {
	programs := b.TempDir()
	shell(b, "cp "+toolsDir+"/benchclient "+programs)

	for _, backend := range []string{"runc", "gvisor"} {
		b.Run(backend, func(b *testing.B) {
			api := newFakeInternet(b).api
			addBenchHandlers(api.mux)
			h := newHost(b, sharedDaemon(b), "default")
			client := oci.Compose(bind(programs+"/benchclient", "/benchclient", "ro"), bind(api.caFile, "/test/ca.pem", "ro"),
				oci.WithEnv([]string{"API_KEY=" + benchKey, "SSL_CERT_FILE=/test/ca.pem"}))
			keyFile := writeFile(b, b.TempDir()+"/key", benchKey)
			containers := map[string]*container{
				"open": api.startSandbox(new(*h).withProfile(backend, "waive = ['mount.protected']"), client),
				"terminated": api.startSandbox(new(*h).withProfile(backend, api.profile(
					secretTable("API_KEY", keyFile, "api.test:443"),
					httpTable("api.test:443", `allow = ["* /bench/*"]`, `deny = ["* /admin/**"]`))), client),
			}

			measures := []struct{ title, arguments string }{
				{"request, ms", "requests https://api.test/bench/think 20"},
				{"download, MiB/s", "download https://api.test/bench/download"},
				{"upload, MiB/s", "upload https://api.test/bench/upload 128"},
				{"event, ms", "events https://api.test/bench/events"},
			}
			results := map[string]samples{}
			var titles []string
			for b.Loop() {
				for _, protocol := range []string{"http1", "http2"} {
					for _, measure := range measures {
						title := backend + ": " + protocol + " " + measure.title
						if results[title] == nil {
							results[title] = samples{}
							titles = append(titles, title)
						}
						for name, c := range containers {
							output := c.succeeds("/benchclient " + protocol + " " + measure.arguments)
							for field := range strings.FieldsSeq(output) {
								results[title].add(name, must(strconv.ParseFloat(field, 64)))
							}
						}
					}
				}
			}

			for _, title := range titles {
				results[title].show(title, 50, "open", "terminated")
				if strings.HasSuffix(title, "event, ms") {
					results[title].show(title+", p99", 99, "open", "terminated")
				}
			}
		})
	}
}

func addBenchHandlers(mux *http.ServeMux) {
	// The data is random, so that the search for the key has no easy time.
	block := make([]byte, mib)
	_, _ = rand.Read(block)
	answer := strings.Repeat("Something short. ", 100)

	mux.HandleFunc("POST /bench/think", func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		time.Sleep(10 * time.Millisecond)
		_, _ = io.WriteString(w, answer)
	})
	mux.HandleFunc("GET /bench/download", func(w http.ResponseWriter, _ *http.Request) {
		const blocks = 128
		w.Header().Set("Content-Length", strconv.Itoa(blocks*mib))
		for range blocks {
			_, _ = w.Write(block)
		}
	})
	mux.HandleFunc("GET /bench/events", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		for range 40 {
			time.Sleep(5 * time.Millisecond)
			fmt.Fprintf(w, "data: %d\n\n", time.Now().UnixNano())
			_ = http.NewResponseController(w).Flush()
		}
	})
}
