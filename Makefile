# "make help" lists the targets. A "##" comment after a target is its description there, and "##@" starts a group.

export GOTOOLCHAIN := go1.27.3

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
LDFLAGS := -s -w -X github.com/bulkhead-runtime/bulkhead/shim/internal/invocation.version=$(VERSION)

# Every go command here uses -trimpath and, where it can, CGO_ENABLED=0. Both are part of the build cache's key, so
# the product, the tests, the tools and the linters then share compiled packages.
# no_grpc keeps a gRPC server and net/http out of containerd's API packages.
# grpcnotrace keeps html/template out of the gRPC client. Its use of reflection stops the linker from dropping any method.
GO_FLAGS := -trimpath -tags=no_grpc,grpcnotrace

# GOARCH=arm64 cross-builds build, stage, dist and image. Programs for another architecture stay apart from this machine's.
HOST_ARCH := $(subst x86_64,amd64,$(subst aarch64,arm64,$(shell uname -m)))
ARCH      := $(or $(GOARCH),$(HOST_ARCH))
ifeq ($(ARCH),$(HOST_ARCH))
BIN := bin
else
BIN := bin/$(ARCH)
CC  := $(subst amd64,x86_64,$(subst arm64,aarch64,$(ARCH)))-linux-gnu-gcc
endif

# The Firecracker guest exists only for x86-64, and is made from this machine's packages.
CAN_BUILD_GUEST := $(filter amd64-amd64,$(HOST_ARCH)-$(ARCH))

.DEFAULT_GOAL := build
.PHONY: help build generate guest stage install dist image demo clean lint bench bench-vm
.PHONY: tools downloads packages demo-packages test-packages client-packages
.PHONY: test test-unit test-vm test-docker test-clients test-vm-clients test-cri
.PHONY: test-faults test-vm-faults test-soak test-race

include integration/tools/tools.mk

##@ Build and install

help: ## List these targets
	@awk -F ':.*## ' '/^##@ / { printf "\n%s\n", substr($$0, 5) } /^[a-z-]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' Makefile

build: ## Build bulkhead's programs into bin/ (the default)
	CGO_ENABLED=0 go build $(GO_FLAGS) -ldflags '$(LDFLAGS)' -o $(BIN)/ ./cmd/...

# libcontainer needs cgo to start a container. The agent is linked statically, since the guest has no libraries.
guest: packages ## Build the Firecracker guest into bin/guest; GUEST_KERNEL=VMLINUX replaces the distribution's kernel
	$(if $(CAN_BUILD_GUEST),,$(error The Firecracker guest can be built only on and for x86-64; leave out the target guest))
	@$(TOOL_SRC)/need-packages kmod lz4 xz-utils zstd
	CGO_ENABLED=1 go build -trimpath -tags 'no_grpc seccomp netgo osusergo' -ldflags '-s -w -extldflags -static' \
		-o $(TOOLS)/agent ./backends/firecracker/agent
	backends/firecracker/make-guest $(TOOLS)/agent bin/guest $(GUEST_KERNEL)

stage: build $(TOOLS)/runsc $(GVISOR_HELPERS) ## Lay out an installation in bin/stage, with the guest if it has been built
	rm -rf bin/stage
	install -D -t bin/stage/bin $(BIN)/bulkhead* $(BIN)/containerd-shim-bulkhead-v1
	install -D -t bin/stage/lib/bulkhead $(TOOLS)/runsc
	install -D -t bin/stage/lib/bulkhead/gvisor-bin $(TOOLS)/gvisor-bin/*
	[ ! -d $(BIN)/guest ] || install -D -m 644 -t bin/stage/lib/bulkhead/guest bin/guest/*

PREFIX ?= /usr/local

install: stage ## Install under PREFIX (/usr/local), and register the runtime with containerd
	bin/stage/bin/bulkhead install --prefix $(PREFIX)

dist: $(if $(CAN_BUILD_GUEST),guest) ## Build a tarball and a .deb into bin/dist, with the guest on x86-64; GOARCH=arm64 cross-builds
	$(MAKE) stage
	contrib/package/make-dist bin/stage $(VERSION) bin/dist

IMAGE ?= localhost/bulkhead

image: stage bin/tools/pack-image ## Build the Helm chart's image, IMAGE:VERSION, as the OCI archive bin/image.tar
	rm -rf bin/image
	cp -al bin/stage bin/image
	CGO_ENABLED=0 go build $(GO_FLAGS) -ldflags '-s -w' -o bin/image/bin/ ./contrib/kubernetes/bulkhead-node
	bin/tools/pack-image bin/image $(IMAGE):$(subst +,-,$(VERSION)) bin/image.tar

demo: build $(DEMO_TOOLS) $(TOOLS)/demoserver demo-packages ## Run a few containers under a policy, on a private containerd (needs root)
	@integration/isolate integration/demo

clean: ## Remove bin/
	rm -rf bin

##@ Test (as root, except for test-unit)

# RUN and BACKENDS narrow the integration tests, RACE=1 gives the unit tests the race detector, and LOG names a file
# for the whole output, as test2json events. integration/suite_test.go defines the suites.
export RUN BACKENDS RACE LOG

# A guest that has been built is kept up to date, since Firecracker's tests run wherever it boots.
TEST_SETUP := build tools test-packages $(if $(wildcard bin/guest),guest)

test-unit: $(TOOLS)/gotestsum ## Run the unit tests, with no root and no system packages; RACE=1 adds -race
	integration/run-tests unit

test: $(TEST_SETUP) ## Run the unit and integration tests; RUN=PATTERN and BACKENDS=LIST narrow the latter
	integration/run-tests all

test-docker: $(TEST_SETUP) client-packages $(DOCKER_TOOLS) ## Run the tests that use nerdctl and Docker
	integration/run-tests integration -suite=docker

test-clients: $(TEST_SETUP) client-packages $(CLIENT_TOOLS) $(TASK_TOOLS) dist ## Run those, and the tests of Kubernetes, the packages and the guides
	$(MAKE) image
	integration/run-tests integration -suite=clients

test-cri: $(TEST_SETUP) client-packages $(TOOLS)/critest ## Run critest, and compare with the stock runc shim
	integration/run-tests integration -suite=cri

test-vm: $(TEST_SETUP) guest ## Run the integration tests in emulated hosts, which have KVM, cgroup v2 and systemd
	integration/run-tests-in-vm -suite=vm

test-vm-clients: $(TEST_SETUP) guest client-packages $(CLIENT_TOOLS) ## Run the slow and client tests there, on Firecracker
	BACKENDS=firecracker integration/run-tests-in-vm -suite=vm-clients

FAULTS ?= 300

test-faults: $(TEST_SETUP) ## Inject FAULTS (300) faults on each backend
	TIMEOUT=3h integration/run-tests integration -suite=faults -faults=$(FAULTS)

test-vm-faults: $(TEST_SETUP) guest ## Inject a tenth as many on Firecracker, in an emulated host
	BACKENDS=firecracker integration/run-tests-in-vm -suite=faults -faults=$$(($(FAULTS) / 10))

test-soak: $(TEST_SETUP) ## Run thousands of containers and execs, and look for leaks
	TIMEOUT=3h BACKENDS=$${BACKENDS:-runc,gvisor} integration/run-tests integration -suite=soak

# The race detector needs cgo, and a program with cgo cannot enter the proxy's jail, so the gateway is built without it.
# halt_on_error makes the shim exit at its first race, which fails the test.
test-race: $(TEST_SETUP) ## Run the integration tests with the resident built with -race
	CGO_ENABLED=1 go build -race $(GO_FLAGS) -o bin/ ./cmd/bulkhead-resident
	GORACE='halt_on_error=1 atexit_sleep_ms=0' integration/run-tests integration; \
		status=$$?; $(MAKE) build; exit $$status

bench: build tools test-packages $(TOOLS)/debian-pandas.tar $(TOOLS)/debian-work.tar ## Run the benchmarks; BENCH=PATTERN and RUNS=N narrow them
	integration/run-bench

bench-vm: build tools test-packages guest $(TOOLS)/containerd-shim-runsc-v1 ## Run Firecracker's, in an emulated host
	integration/run-bench vm

##@ Develop

# golangci-lint runs go list itself, and takes build flags only from GOFLAGS.
golangci_lint = GOFLAGS="$$(go env GOFLAGS) $(1)" $(CURDIR)/$(TOOLS)/golangci-lint run ./...

# The main module is checked with cgo, which the guest agent needs.
# For arm64, go list -export compiles without linking, and -N -l skips the optimiser.
lint: packages $(TOOLS)/golangci-lint ## Run go vet and golangci-lint on all code, tests too, and compile for arm64
	CGO_ENABLED=1 go vet $(GO_FLAGS) ./...
	CGO_ENABLED=0 go -C integration vet -trimpath ./...
	integration/compat/run-in-module go vet ./...
	CGO_ENABLED=0 go -C contrib/image vet -trimpath ./...
	CGO_ENABLED=0 GOARCH=arm64 go list -export $(GO_FLAGS) -gcflags='all=-N -l -dwarf=false' ./cmd/... >/dev/null
	CGO_ENABLED=1 $(call golangci_lint,$(GO_FLAGS))
	cd integration && CGO_ENABLED=0 $(call golangci_lint,-trimpath)
	cd contrib/image && CGO_ENABLED=0 $(call golangci_lint,-trimpath)
	integration/compat/run-in-module $(CURDIR)/$(TOOLS)/golangci-lint run ./...

# The eBPF programs are checked in compiled, so that building bulkhead needs no clang.
BPF := backends/internal/watch/bpfwatch/bpf

generate: ## Compile the eBPF programs again
	@$(TOOL_SRC)/need-packages clang llvm libbpf-dev linux-libc-dev
	clang -target bpfel -O2 -g -Wall -Werror -ffile-prefix-map=$(CURDIR)=. -I/usr/include/$$(uname -m)-linux-gnu \
		-DSOURCE_HASH=\"$$(cat $(BPF)/*.c $(sort $(wildcard $(BPF)/*.h)) | sha256sum | cut -c1-64)\" \
		-c $(BPF)/programs.c -o $(BPF)/programs.o
	llvm-strip -g $(BPF)/programs.o

tools: $(TEST_TOOLS) ## Build containerd, runc, runsc and the other programs that the tests use into bin/tools

# This uses little CPU, so .ci/run runs it beside the first compile.
downloads: packages test-packages client-packages $(addprefix $(TOOLS)/,containerd-debian runc-debian dockerd python deno libwasmtime.so)
	for module in integration contrib/image $(dir $(wildcard $(TOOL_SRC)/*/go.mod)); do go -C $$module mod download || exit; done

# runc needs a C compiler and libseccomp, and the test image is made from busybox.
packages:
	@$(TOOL_SRC)/need-packages gcc libc6-dev pkg-config libseccomp-dev busybox-static

# The demo's agent has a network, and its image has this machine's git and curl.
demo-packages:
	@$(TOOL_SRC)/need-packages iproute2 git curl

# The tests set up networks, and run a coding agent's usual programs in containers. Node.js and Java often come from
# their makers' own packages, which conflict with the distribution's, so those are installed only if a program is missing.
unless_installed = $(if $(wildcard /usr/bin/$(1)),,$(2))

test-packages: demo-packages
	@$(TOOL_SRC)/need-packages openssl python3 python3-pip logrotate procps $(call unless_installed,node,nodejs) \
		$(call unless_installed,npm,npm) $(call unless_installed,javac,default-jdk-headless)

# nerdctl, Docker and Kubernetes set up their networks with these.
client-packages:
	@$(TOOL_SRC)/need-packages iptables containernetworking-plugins
