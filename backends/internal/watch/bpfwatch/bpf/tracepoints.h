// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// These programs run on raw tracepoints, for a kernel without the bpf LSM. They look at a system call as it
// returns. If it succeeded, they report the file or socket that its descriptor refers to. It then does not
// matter how the workload wrote the arguments, or whether those can be read.
//
// They know only native system calls. The container's seccomp profile blocks the others, and io_uring.

// The loader sets these for the host's architecture.
const volatile struct {
	__s32 open, creat, openat, openat2, open_by_handle_at, truncate;
	__s32 execve, execveat;
	__s32 connect, sendto, sendmsg, sendmmsg;
} syscall_numbers = {};

struct call {
	int number;
	long result;
	__u64 args[5];
};

static __always_inline int number_of(void *registers)
{
	struct pt_regs___x86 *x86 = registers;
	if (bpf_core_field_exists(x86->orig_ax))
		return BPF_CORE_READ(x86, orig_ax);
	return BPF_CORE_READ((struct pt_regs___arm64 *)registers, syscallno);
}

static __always_inline void read_args(struct call *call, void *registers)
{
	struct pt_regs___x86 *x86 = registers;
	if (bpf_core_field_exists(x86->orig_ax)) {
		call->args[0] = BPF_CORE_READ(x86, di);
		call->args[1] = BPF_CORE_READ(x86, si);
		call->args[2] = BPF_CORE_READ(x86, dx);
		call->args[3] = BPF_CORE_READ(x86, r10);
		call->args[4] = BPF_CORE_READ(x86, r8);
		return;
	}
	// On arm64 the general registers come first in pt_regs, and the result has overwritten x0.
	bpf_probe_read_kernel(call->args, sizeof(call->args), registers);
	call->args[0] = BPF_CORE_READ((struct pt_regs___arm64 *)registers, orig_x0);
}

// send_user_lookup is send_lookup for a name in the workload's memory.
static __always_inline void send_user_lookup(struct event *e, int dirfd, __u64 name)
{
	char first;
	if (bpf_probe_read_user(&first, sizeof(first), (void *)name))
		return;
	send_name(e, (void *)name, true);
	if (first != '/')
		send_base(e, dirfd);
}

static __always_inline void report_open(struct call *call)
{
	int dirfd = call->args[0];
	__u64 name = call->args[1];
	__u64 flags = call->args[2];
	bool has_descriptor = call->result >= 0;
	struct file *file = has_descriptor ? file_of(call->result) : NULL;
	if (call->number == syscall_numbers.open) {
		dirfd = AT_FDCWD;
		name = call->args[0];
		flags = call->args[1];
	} else if (call->number == syscall_numbers.creat || call->number == syscall_numbers.truncate) {
		dirfd = AT_FDCWD;
		name = call->args[0];
		flags = O_TRUNC;
		has_descriptor = has_descriptor && call->number == syscall_numbers.creat;
	} else if (call->number == syscall_numbers.open_by_handle_at) {
		name = 0;
	} else if (call->number == syscall_numbers.openat2) {
		// The flags of openat2(2) are in user memory, which may be unreadable, or may have changed since the
		// kernel read it.
		bool unreadable = bpf_probe_read_user(&flags, sizeof(flags), (void *)call->args[2]);
		if (has_descriptor && (unreadable || modifies(BPF_CORE_READ(file, f_flags))))
			flags = O_TRUNC;
	}

	struct event e;
	// A call that a signal has interrupted is restarted, or has done nothing.
	if (flags & O_PATH || !modifies(flags) || call->result == -ERESTARTSYS || !init_if_monitored(&e, KIND_WRITE))
		return;
	begin_event(&e);
	send_user_lookup(&e, dirfd, name);
	if (!has_descriptor) {
		end_event(&e, KIND_WRITE, call->result < 0 ? FLAG_BY_NAME | FLAG_FAILED : FLAG_BY_NAME);
		return;
	}
	if (file)
		send_path(&e, RECORD_RESOLVED, path_of(file));
	end_event(&e, KIND_WRITE, has_type(file, S_IFIFO) ? FLAG_FIFO : 0);
}

static __always_inline void report_failed_exec(struct call *call)
{
	struct event e;
	if (call->result >= 0 || is_path_search_miss(-call->result) || !init_if_monitored(&e, KIND_EXEC))
		return;
	bool at = call->number == syscall_numbers.execveat;
	begin_event(&e);
	send_user_lookup(&e, at ? call->args[0] : AT_FDCWD, at ? call->args[1] : call->args[0]);
	end_failed_exec(&e, -call->result);
}

// This overlays struct sockaddr_in and struct sockaddr_in6, as far as they are read.
struct address {
	__u16 family, port;
	union {
		__u32 ipv4;
		struct {
			__u32 flow;
			__u8 ipv6[16];
		};
	};
};

// read_peer reads the socket's remote address, and reports whether the socket is connected or connecting.
static __always_inline bool read_peer(struct address *to, struct sock_common *sock)
{
	to->family = BPF_CORE_READ(sock, skc_family);
	to->port = BPF_CORE_READ(sock, skc_dport);
	to->ipv4 = BPF_CORE_READ(sock, skc_daddr);
	if (to->family == AF_INET6 && bpf_core_field_exists(sock->skc_v6_daddr))
		bpf_core_read(to->ipv6, sizeof(to->ipv6), &sock->skc_v6_daddr);
	return to->port != 0;
}

// read_address_arg reads the address that the call was given, and reports whether it could.
static __always_inline bool read_address_arg(struct address *to, struct call *call)
{
	void *address = (void *)(call->number == syscall_numbers.sendto ? call->args[4] : call->args[1]);
	// A struct msghdr starts with the address's pointer, and a struct mmsghdr with a struct msghdr.
	bool in_message = call->number == syscall_numbers.sendmsg || call->number == syscall_numbers.sendmmsg;
	if (in_message && bpf_probe_read_user(&address, sizeof(address), address))
		return false;
	const int ipv4_size = 8;
	if (bpf_probe_read_user(to, ipv4_size, address))
		return false;
	return to->family != AF_INET6 || !bpf_probe_read_user(to, sizeof(*to), address);
}

static __always_inline void report_connect(struct call *call)
{
	struct event e;
	if (!init_if_monitored(&e, KIND_CONNECT))
		return;
	struct file *file = file_of(call->args[0]);
	if (!has_type(file, S_IFSOCK))
		return;
	struct socket *socket = BPF_CORE_READ(file, private_data);
	struct sock_common *sock = (void *)BPF_CORE_READ(socket, sk);
	if (!is_ip(BPF_CORE_READ(sock, skc_family)))
		return;

	struct address to = {};
	long result = call->result;
	bool in_progress = result >= 0 || result == -EINPROGRESS || result == -EINTR || result == -ERESTARTSYS;
	bool known = (in_progress && read_peer(&to, sock)) || read_address_arg(&to, call);
	if (!known) {
		e.lost = in_progress;
		count_if_lost(&e, KIND_CONNECT);
		return;
	}
	if (!is_ip(to.family))
		return;
	begin_event(&e);
	e.record.type = RECORD_ADDRESS;
	__builtin_memcpy(e.record.data, &to, sizeof(to));
	send_record(&e, sizeof(to));
	end_event(&e, KIND_CONNECT, 0);
}

// This runs for every system call on the host, so it first returns for the calls that are not monitored.
SEC("raw_tracepoint/sys_exit")
int bulkhead_exit(struct bpf_raw_tracepoint_args *tracepoint)
{
	void *registers = (void *)tracepoint->args[0];
	int n = number_of(registers);
	bool opens = n == syscall_numbers.openat || n == syscall_numbers.open || n == syscall_numbers.creat ||
		     n == syscall_numbers.openat2 || n == syscall_numbers.open_by_handle_at ||
		     n == syscall_numbers.truncate;
	bool execs = n == syscall_numbers.execve || n == syscall_numbers.execveat;
	bool connects = n == syscall_numbers.connect || n == syscall_numbers.sendto ||
			n == syscall_numbers.sendmsg || n == syscall_numbers.sendmmsg;
	if (!opens && !execs && !connects)
		return 0;

	struct call call = { .number = n, .result = tracepoint->args[1] };
	read_args(&call, registers);
	__u64 send_flags = n == syscall_numbers.sendmsg ? call.args[2] : call.args[3];
	if (opens)
		report_open(&call);
	else if (execs)
		report_failed_exec(&call);
	else if (n == syscall_numbers.connect || send_flags & MSG_FASTOPEN)
		report_connect(&call);
	return 0;
}

// This runs after a successful exec, before the new program's first instruction.
SEC("raw_tracepoint/sched_process_exec")
int bulkhead_execed(struct bpf_raw_tracepoint_args *tracepoint)
{
	struct linux_binprm *exec = (void *)tracepoint->args[2];
	struct event e;
	if (!init_if_monitored(&e, KIND_EXEC))
		return 0;

	// By now the file of a script is its interpreter.
	bool script = is_script(exec);
	begin_event(&e);
	if (script || !BPF_CORE_READ(exec, fdpath))
		send_name(&e, BPF_CORE_READ(exec, filename), false);
	if (!script)
		send_path(&e, RECORD_RESOLVED, path_of(BPF_CORE_READ(exec, file)));
	end_exec(&e, exec, BPF_CORE_READ(current_task(), mm, arg_start), script ? FLAG_BY_NAME : 0);
	return 0;
}
