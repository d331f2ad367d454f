# The programs that the tests, the demo and the lint run, most of them built from a pinned Go module.
# Each has a module of its own, outside the product's go.mod, because their requirements conflict: runsc does not
# compile against containerd's runtime-spec. containerd's module pins the same versions as integration/go.mod, so
# that the tests reuse its compiled packages.

TOOLS    := $(BIN)/tools
TOOL_SRC := integration/tools

# $(call tool,MODULE,FLAGS AND PACKAGE[,1 for cgo]) builds the target.
tool = CGO_ENABLED=$(or $(3),0) go -C $(TOOL_SRC)/$(1) build -trimpath -o $(CURDIR)/$@ $(2)

GVISOR_HELPERS := $(addprefix $(TOOLS)/gvisor-bin/,gvisor-sentry-prewarmer gvisor-proc-umounter runsc-fd-parking)
DEMO_TOOLS     := $(addprefix $(TOOLS)/,containerd ctr runc runsc gvisor-bin/gvisor_sentry) $(GVISOR_HELPERS)
TEST_TOOLS     := $(DEMO_TOOLS) $(addprefix $(TOOLS)/,containerd-shim-runc-v2 containerd-1.7 containerd-debian runc-debian \
	shimtest-testbin posixtest probe everyday goclient otlpreceiver benchclient tool.wasm gotestsum release-e778ee0 python)
TEST_TOOLS     += $(addprefix $(TOOLS)/,deno engine-allow-all mcp-server.tar \
	libwasmtime.so tool.component.wasm idle.component.wasm)
DOCKER_TOOLS   := $(addprefix $(TOOLS)/,nerdctl dockerd prometheus promtool)
CLIENT_TOOLS   := $(DOCKER_TOOLS) $(TOOLS)/kubernetes $(TOOLS)/helm
TASK_TOOLS     := $(addprefix $(TOOLS)/,docker-compose debian-dev.tar debian-docker.tar)

$(TOOLS)/runc $(GVISOR_HELPERS): | packages

$(TOOLS)/containerd: $(TOOL_SRC)/containerd/go.mod
	$(call tool,containerd,-tags 'no_btrfs no_devmapper no_zfs' github.com/containerd/containerd/v2/cmd/containerd)

$(TOOLS)/ctr: $(TOOL_SRC)/containerd/go.mod
	$(call tool,containerd,-tags 'no_btrfs no_devmapper no_zfs' github.com/containerd/containerd/v2/cmd/ctr)

# These are the flags of containerd's releases. Without no_grpc the shim is slower, and so an unfair baseline.
$(TOOLS)/containerd-shim-runc-v2: $(TOOL_SRC)/containerd/go.mod
	$(call tool,containerd,-tags no_grpc -ldflags '-s -w' github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2)

$(TOOLS)/containerd-1.7: $(TOOL_SRC)/containerd-1.7/go.mod
	$(call tool,containerd-1.7,-tags 'no_btrfs no_devmapper no_zfs no_aufs no_cri' \
		github.com/containerd/containerd/cmd/containerd)

# The distribution's containerd (1.6 on Debian 12) is unpacked, never installed,
# because its package starts a daemon.
$(TOOLS)/containerd-debian:
	$(TOOL_SRC)/unpack-deb containerd usr/bin/containerd $@

$(TOOLS)/runc-debian:
	$(TOOL_SRC)/unpack-deb runc usr/sbin/runc $@

$(TOOLS)/runc: $(TOOL_SRC)/runc/go.mod
	$(call tool,runc,-tags seccomp github.com/opencontainers/runc,1)

$(TOOLS)/runsc $(TOOLS)/gvisor-bin/gvisor_sentry &: $(TOOL_SRC)/build-runsc $(TOOL_SRC)/runsc/go.mod \
		$(wildcard $(TOOL_SRC)/runsc/precompile/*)
	$(TOOL_SRC)/build-runsc $(CURDIR)/$(TOOLS)

$(TOOLS)/containerd-shim-runsc-v1: $(TOOL_SRC)/runsc/go.mod
	$(call tool,runsc,gvisor.dev/gvisor/shim)

# runsc's module carries three freestanding C programs that it needs beside it.
$(TOOLS)/gvisor-bin/gvisor-sentry-prewarmer: HELPER := prewarmer
$(TOOLS)/gvisor-bin/gvisor-proc-umounter:    HELPER := procumounter
$(TOOLS)/gvisor-bin/runsc-fd-parking:        HELPER := fdparking
$(GVISOR_HELPERS): $(TOOLS)/gvisor-bin/gvisor_sentry
	$(CC) -Os -static -no-pie -nostdlib -ffreestanding -fno-stack-protector -o $@ \
		"$$(go -C $(TOOL_SRC)/runsc list -m -f '{{.Dir}}' gvisor.dev/gvisor)/runsc/$(HELPER)/$(HELPER).c"

$(TOOLS)/shimtest-testbin: integration/go.mod
	CGO_ENABLED=0 go -C integration build -trimpath -o $(CURDIR)/$@ github.com/containerd/shimtest/cmd/testbin

$(TOOLS)/probe: $(wildcard integration/probe/*.go)
	CGO_ENABLED=0 go -C integration build -trimpath -o $(CURDIR)/$@ ./probe

$(TOOLS)/everyday: $(wildcard integration/everyday/*.go)
	CGO_ENABLED=0 go -C integration build -trimpath -o $(CURDIR)/$@ ./everyday

$(TOOLS)/goclient: integration/goclient/main.go integration/go.mod
	CGO_ENABLED=0 go -C integration build -trimpath -o $(CURDIR)/$@ ./goclient

$(TOOLS)/otlpreceiver: integration/otlpreceiver/main.go integration/go.mod
	CGO_ENABLED=0 go -C integration build -trimpath -o $(CURDIR)/$@ ./otlpreceiver

$(TOOLS)/benchclient: integration/benchclient/main.go
	CGO_ENABLED=0 go -C integration build -trimpath -o $(CURDIR)/$@ ./benchclient

$(TOOLS)/demoserver: $(wildcard integration/demoserver/*.go integration/standin/*.go integration/testca/*.go)
	CGO_ENABLED=0 go -C integration build -trimpath -o $(CURDIR)/$@ ./demoserver

$(TOOLS)/tool.wasm: integration/tool/main.go
	GOOS=wasip1 GOARCH=wasm go -C integration build -trimpath -o $(CURDIR)/$@ ./tool

# The v8 backend's engine comes from its makers' npm package.
$(TOOLS)/deno: $(TOOL_SRC)/deno/package-lock.json | test-packages
	$(TOOL_SRC)/unpack-npm $(TOOL_SRC)/deno $@.npm
	install $@.npm/node_modules/@deno/*/deno $@
	rm -rf $@.npm

# This bulkhead-engine turns Deno's permission checks off, for the test that the jail holds alone. It follows every build.
$(TOOLS)/engine-allow-all: build
	CGO_ENABLED=0 go build $(GO_FLAGS) -o $@ \
		-ldflags '$(LDFLAGS) -X github.com/bulkhead-runtime/bulkhead/internal/engine/launcher.denoPermissions=--allow-all' \
		./cmd/bulkhead-engine

# The image has a TypeScript MCP server and its packages, and nothing else. The tests run the client in bin/tools/mcp-server.
$(TOOLS)/mcp-server.tar: $(wildcard $(TOOL_SRC)/mcp-server/*) integration/mkimage | test-packages
	$(TOOL_SRC)/unpack-npm $(TOOL_SRC)/mcp-server $(TOOLS)/mcp-server/app
	integration/mkimage -n example.test/mcp-server:1 -e /app/server.ts -r $(TOOLS)/mcp-server $@

$(TOOLS)/libwasmtime.so: $(TOOL_SRC)/wasmtime/requirements.txt | test-packages
	$(TOOL_SRC)/unpack-wasmtime $@

$(TOOLS)/tool.component.wasm: integration/component/app.py integration/component/world.wit $(TOOL_SRC)/build-component \
		$(TOOL_SRC)/componentize/requirements.txt | test-packages
	$(TOOL_SRC)/build-component integration/component $@

$(TOOLS)/idle.component.wasm: integration/component/idle.wat | test-packages
	$(TOOL_SRC)/assemble-wat $< $@

$(TOOLS)/posixtest: go.mod
	CGO_ENABLED=0 go test -trimpath -vet=off -c -o $@ github.com/hanwen/go-fuse/v2/posixtest

$(TOOLS)/golangci-lint: $(TOOL_SRC)/golangci-lint/go.mod
	$(call tool,golangci-lint,github.com/golangci/golangci-lint/v2/cmd/golangci-lint)

$(TOOLS)/gotestsum: $(TOOL_SRC)/gotestsum/go.mod
	$(call tool,gotestsum,gotest.tools/gotestsum)

# The first release, which the upgrade tests start from.
$(TOOLS)/release-e778ee0:
	$(TOOL_SRC)/build-release e778ee0 $@

$(TOOLS)/nerdctl:
	$(TOOL_SRC)/build-module github.com/containerd/nerdctl/v2@v2.4.2 build -o $(CURDIR)/$@ ./cmd/nerdctl

$(TOOLS)/critest:
	$(TOOL_SRC)/build-module sigs.k8s.io/cri-tools@v1.37.0 test -c -vet=off -o $(CURDIR)/$@ ./cmd/critest

$(TOOLS)/dockerd:
	$(TOOL_SRC)/unpack-docker $(TOOLS)

# conda-forge's Prometheus has no promtool. Debian 12 has both in one package, and later releases in two.
$(TOOLS)/prometheus:
	$(TOOL_SRC)/unpack-deb prometheus usr/bin/prometheus $@

$(TOOLS)/promtool:
	$(TOOL_SRC)/unpack-deb prometheus usr/bin/promtool $@ || $(TOOL_SRC)/unpack-deb promtool usr/bin/promtool $@

$(TOOLS)/docker-compose:
	$(TOOL_SRC)/unpack-compose $@

# These are two images: a developer's, and that of docs/docker-in-sandbox.md.
$(TOOLS)/debian-dev.tar:
	$(TOOL_SRC)/make-debian-image $@ ca-certificates git npm passwd python3-venv sudo

$(TOOLS)/debian-docker.tar:
	$(TOOL_SRC)/make-debian-image $@ ca-certificates docker.io docker-cli

# The benchmark of restores runs a server with numpy and pandas loaded.
$(TOOLS)/debian-pandas.tar:
	$(TOOL_SRC)/make-debian-image $@ python3-numpy python3-pandas

# The benchmark of work on files runs these.
$(TOOLS)/debian-work.tar:
	$(TOOL_SRC)/make-debian-image $@ gcc libc6-dev git npm python3-venv

# Debian has no kubelet. Without micromamba, the Kubernetes tests are skipped.
$(TOOLS)/kubernetes:
	! command -v micromamba >/dev/null || micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge \
		kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd

$(TOOLS)/helm:
	! command -v micromamba >/dev/null || micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge kubernetes-helm=4

# It runs on this machine, whatever architecture the image is for.
bin/tools/pack-image: $(wildcard contrib/image/*)
	CGO_ENABLED=0 GOARCH=$(HOST_ARCH) go -C contrib/image build -trimpath -o $(CURDIR)/$@ .

# Python 3.13 with the SDKs of Anthropic, OpenAI and MCP. If it cannot be made, the tests that use it are skipped.
$(TOOLS)/python: $(TOOL_SRC)/python/requirements.txt $(TOOL_SRC)/python/python3
	-$(TOOL_SRC)/unpack-python $@
