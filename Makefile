export GOTOOLCHAIN := go1.27.3

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
LDFLAGS := -s -w -X github.com/bulkhead-runtime/bulkhead/shim/internal/invocation.version=$(VERSION)
# no_grpc keeps a gRPC server and net/http out of containerd's API packages.
GO_FLAGS := -trimpath -tags no_grpc

.PHONY: build guest tools packages test-packages demo test test-vm bench lint clean

build:
	CGO_ENABLED=0 go build $(GO_FLAGS) -ldflags '$(LDFLAGS)' -o bin/ ./cmd/...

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

demo: build $(DEMO_TOOLS)
	@integration/isolate integration/demo

# The tests wire networks, and do an agent's everyday work.
test-packages:
	@$(TOOL_SRC)/need-packages iproute2 git curl python3 python3-pip

test: build tools test-packages
	integration/run-tests

test-vm: build tools test-packages guest
	integration/run-tests-in-vm

bench: build tools
	integration/run-bench

lint: packages $(TOOLS)/golangci-lint
	go vet $(GO_FLAGS) ./...
	go -C integration vet ./...
	$(TOOLS)/golangci-lint run ./...
	cd integration && ../$(TOOLS)/golangci-lint run ./...

clean:
	rm -rf bin
