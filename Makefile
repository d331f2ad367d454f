export GOTOOLCHAIN := go1.27.3

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
LDFLAGS := -s -w -X github.com/bulkhead-runtime/bulkhead/shim/internal/invocation.version=$(VERSION)
# no_grpc keeps a gRPC server and net/http out of containerd's API packages.
GO_FLAGS := -trimpath -tags no_grpc

.PHONY: build generate guest stage install dist tools packages test-packages client-packages demo test test-vm test-clients test-vm-clients test-cri test-faults test-vm-faults test-soak test-race bench bench-vm lint clean

build:
	CGO_ENABLED=0 go build $(GO_FLAGS) -ldflags '$(LDFLAGS)' -o bin/ ./cmd/...

# The eBPF programs are checked in compiled, so that building bulkhead needs no clang.
BPF := backends/internal/watch/bpfwatch/bpf

generate:
	@$(TOOL_SRC)/need-packages clang llvm libbpf-dev linux-libc-dev
	clang -target bpfel -O2 -g -Wall -Werror -ffile-prefix-map=$(CURDIR)=. -I/usr/include/$$(uname -m)-linux-gnu \
		-DSOURCE_HASH=\"$$(cat $(BPF)/*.c $(sort $(wildcard $(BPF)/*.h)) | sha256sum | cut -c1-64)\" \
		-c $(BPF)/programs.c -o $(BPF)/programs.o
	llvm-strip -g $(BPF)/programs.o

include integration/tools/tools.mk

# runc needs a C compiler and libseccomp; the test image is made from busybox.
packages:
	@$(TOOL_SRC)/need-packages gcc libc6-dev pkg-config libseccomp-dev busybox-static

$(TOOLS)/runc $(GVISOR_HELPERS): | packages

tools: $(TEST_TOOLS)

# libcontainer needs cgo to start a container, and the agent has no libraries beside it.
# GUEST_KERNEL names a vmlinux to use in place of the distribution's.
guest: packages
	@$(TOOL_SRC)/need-packages kmod lz4 xz-utils zstd
	CGO_ENABLED=1 go build -trimpath -tags 'no_grpc seccomp netgo osusergo' -ldflags '-s -w -extldflags -static' \
		-o $(TOOLS)/agent ./backends/firecracker/agent
	backends/firecracker/make-guest $(TOOLS)/agent bin/guest $(GUEST_KERNEL)

# bin/stage is laid out as an installation is. It has the guest if that has been made.
stage: build $(TOOLS)/runsc $(GVISOR_HELPERS)
	rm -rf bin/stage
	install -D -t bin/stage/bin bin/bulkhead* bin/containerd-shim-bulkhead-v1
	install -D -t bin/stage/lib/bulkhead $(TOOLS)/runsc
	install -D -t bin/stage/lib/bulkhead/gvisor-bin $(TOOLS)/gvisor-bin/*
	[ ! -d bin/guest ] || install -D -m 644 -t bin/stage/lib/bulkhead/guest bin/guest/*

PREFIX ?= /usr/local

install: stage
	bin/stage/bin/bulkhead install --prefix $(PREFIX)

dist: guest
	$(MAKE) stage
	contrib/package/make-dist bin/stage $(VERSION) bin/dist

demo: build $(DEMO_TOOLS)
	@integration/isolate integration/demo

# The tests wire networks, and do an agent's everyday work.
test-packages:
	@$(TOOL_SRC)/need-packages iproute2 git curl python3 python3-pip logrotate

test: build tools test-packages
	integration/run-tests

test-vm: build tools test-packages guest
	integration/run-tests-in-vm

# nerdctl, Docker and Kubernetes wire their networks with these.
client-packages:
	@$(TOOL_SRC)/need-packages iptables containernetworking-plugins

test-clients: build tools test-packages client-packages $(CLIENT_TOOLS) dist
	integration/run-tests -run '^Test(Client|Installed)' -clients

# What is too slow under emulation for make test-vm, on Firecracker alone.
test-vm-clients: build tools test-packages client-packages guest $(CLIENT_TOOLS)
	RUN='^Test(Egress|Monitor|Client|CRI|Doctor|ASandboxOutlives|AShimThat|AFailedStart)' BACKENDS=firecracker integration/run-tests-in-vm -clients

test-cri: build tools client-packages $(TOOLS)/critest
	integration/run-tests -run '^TestCRI' -clients

# How many faults each backend gets. Firecracker gets a tenth of them.
FAULTS ?= 300

test-faults: build tools
	TIMEOUT=3h integration/run-tests -run '^TestFaults' -faults $(FAULTS)

test-vm-faults: build tools guest
	RUN='^TestFaults' BACKENDS=firecracker integration/run-tests-in-vm -faults=$$(($(FAULTS) / 10))

test-soak: build tools
	TIMEOUT=3h integration/run-tests -run '^TestSoak' -soak -backends runc,gvisor

# The race detector needs cgo, and makes a shim that stops at its first race.
test-race: build tools test-packages
	CGO_ENABLED=1 go build -race $(GO_FLAGS) -o bin/ ./cmd/bulkhead-resident ./cmd/bulkhead-gateway
	GORACE='halt_on_error=1 atexit_sleep_ms=0' integration/run-tests -run '^Test' -skip KeepsItsSize; status=$$?; $(MAKE) build; exit $$status

bench: build tools test-packages
	integration/run-bench

bench-vm: build tools test-packages guest $(TOOLS)/containerd-shim-runsc-v1
	integration/run-bench vm

lint: packages $(TOOLS)/golangci-lint
	go vet $(GO_FLAGS) ./...
	GOARCH=arm64 CGO_ENABLED=0 go build $(GO_FLAGS) -o /dev/null ./cmd/...
	go -C integration vet ./...
	$(TOOLS)/golangci-lint run ./...
	cd integration && ../$(TOOLS)/golangci-lint run ./...

clean:
	rm -rf bin
