// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The programs that see a container's execs, connections and writes. The loader attaches those
// in lsm.h where the kernel allows that, and else those in tracepoints.h.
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

// A test compares this with the sources, so that a stale object file is noticed.
const volatile char source_hash[] = SOURCE_HASH;
