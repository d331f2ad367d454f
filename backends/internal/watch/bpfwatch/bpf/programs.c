// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// These eBPF programs report a container's execs, connections and writes. The loader, load.go, attaches
// the programs in lsm.h where the kernel has the bpf LSM, and otherwise those in tracepoints.h.
//
// Run make generate after a change to any file here.

#include "kernel.h"

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

#include "report.h"

#include "lsm.h"
#include "tracepoints.h"

// The kernel lets only a GPL-compatible program read its memory.
char program_license[] SEC("license") = "GPL";

// A test compares this with the sources, to catch a stale object file.
const volatile char source_hash[] = SOURCE_HASH;
