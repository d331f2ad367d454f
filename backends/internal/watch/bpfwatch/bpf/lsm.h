// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// These programs run on LSM hooks. They read the kernel's own copies of a system call's arguments, so a
// second thread cannot change those. They see every path to a hook, including 32-bit calls and io_uring.
// Each returns 0, so none changes a call's result.

// An LSM program attaches without an error even if the bpf LSM is off. The loader reads this to find out.
bool hooks_run;

// send_lookup sends the name that is being opened and, if that is relative, the directory that it starts from.
static __always_inline void send_lookup(struct event *e, int dirfd, struct filename *filename)
{
	const char *name = BPF_CORE_READ(filename, name);
	send_name(e, name, false);

	char first;
	bpf_probe_read_kernel(&first, sizeof(first), name);
	if (first != '/')
		send_base(e, dirfd);
}

// is_backing_file reports whether overlayfs is opening a file of one of its layers, which it does
// with its own credentials. The workload's own open of the merged file has been reported already.
static __always_inline bool is_backing_file(struct file *file)
{
	struct task_struct *task = current_task();
	if (BPF_CORE_READ(task, cred) == BPF_CORE_READ(task, real_cred))
		return false;
	struct mount *mount = mount_of(BPF_CORE_READ(file, f_path.mnt));
	return BPF_CORE_READ(mount, mnt_ns) == MNT_NS_INTERNAL ||
	       BPF_CORE_READ(file, f_inode) != BPF_CORE_READ(file, f_path.dentry, d_inode);
}

SEC("lsm/file_open")
int bulkhead_open(__u64 *args)
{
	if (!hooks_run)
		hooks_run = true;

	struct file *file = (void *)args[0];
	struct event e;
	if (!modifies(BPF_CORE_READ(file, f_flags)) || !init_if_monitored(&e, KIND_WRITE) || is_backing_file(file))
		return 0;

	begin_event(&e);
	struct nameidata *lookup = BPF_CORE_READ(current_task(), nameidata);
	if (lookup)
		send_lookup(&e, BPF_CORE_READ(lookup, dfd), BPF_CORE_READ(lookup, name));
	send_path(&e, RECORD_RESOLVED, path_of(file));
	end_event(&e, KIND_WRITE, has_type(file, S_IFIFO) ? FLAG_FIFO : 0);
	return 0;
}

#define MAX_KERNEL_STACK (64 * 1024)

SEC("lsm/path_truncate")
int bulkhead_trunc(__u64 *args)
{
	// Before Linux 6.2, O_TRUNC and ftruncate(2) reach this hook too, for a file whose open has been reported.
	// Their struct path is inside the struct file. Only that of truncate(2) is on the kernel stack.
	const struct path *path;
	bpf_probe_read_kernel(&path, sizeof(path), args);
	__u64 offset = (__u64)path - (__u64)BPF_CORE_READ(current_task(), stack);
	struct event e;
	if (offset >= MAX_KERNEL_STACK || !init_if_monitored(&e, KIND_WRITE))
		return 0;

	begin_event(&e);
	send_path(&e, RECORD_RESOLVED, path);
	end_event(&e, KIND_WRITE, 0);
	return 0;
}

// An attempt that the kernel refuses never reaches the hooks above, so it is taken from the result of
// do_filp_open. Linux 7.0 renamed that function to do_file_open.
SEC("fexit/do_filp_open")
int bulkhead_failed(__u64 *args)
{
	__u64 result;
	bpf_probe_read_kernel(&result, sizeof(result), &args[3]);
	__u64 error = -result;
	// An open that is interrupted, or that finds no FIFO reader or device, has already passed the file_open hook.
	if (error == 0 || error > MAX_ERRNO || error == EINTR || error == ERESTARTSYS || error == ENXIO)
		return 0;

	struct open_flags *how = (void *)args[2];
	unsigned int flags = BPF_CORE_READ(how, open_flag);
	struct filename *name = (void *)args[1];
	struct event e;
	if (modifies(flags) && init_if_monitored(&e, KIND_WRITE)) {
		begin_event(&e);
		send_lookup(&e, args[0], name);
		end_event(&e, KIND_WRITE, FLAG_BY_NAME | FLAG_FAILED);
		return 0;
	}

	if (flags & FMODE_EXEC && !is_path_search_miss(error) && init_if_monitored(&e, KIND_EXEC)) {
		begin_event(&e);
		send_lookup(&e, args[0], name);
		end_failed_exec(&e, error);
	}
	return 0;
}

// This sends the first half of an exec. Here the file is still the one that was named, and not its interpreter.
SEC("lsm/bprm_creds_for_exec")
int bulkhead_exec(__u64 *args)
{
	struct linux_binprm *exec = (void *)args[0];
	struct event e;
	if (!init_if_monitored(&e, KIND_EXEC))
		return 0;

	begin_event(&e);
	// For execveat(2) with a descriptor, the kernel makes up a name under /dev/fd.
	if (!BPF_CORE_READ(exec, fdpath))
		send_name(&e, BPF_CORE_READ(exec, filename), false);
	send_path(&e, RECORD_RESOLVED, path_of(BPF_CORE_READ(exec, file)));
	count_if_lost(&e, KIND_EXEC);
	return 0;
}

// This sends the second half, once the exec can no longer fail. The arguments are in the new address space, where
// there is no second thread to change them.
SEC("lsm/bprm_committed_creds")
int bulkhead_args(__u64 *args)
{
	struct linux_binprm *exec = (void *)args[0];
	struct event e;
	if (init_if_monitored(&e, KIND_EXEC))
		end_exec(&e, exec, BPF_CORE_READ(exec, p), 0);
	return 0;
}

#define SIZEOF_SOCKADDR_IN6 28

// The kernel has copied the address to a struct sockaddr_storage, so it is safe to read past its length.
static __always_inline void report_address(const void *address, int length)
{
	__u16 family;
	bpf_probe_read_kernel(&family, sizeof(family), address);
	struct event e;
	if (length < (int)sizeof(family) || !is_ip(family) || !init_if_monitored(&e, KIND_CONNECT))
		return;

	begin_event(&e);
	e.record.type = RECORD_ADDRESS;
	bpf_probe_read_kernel(e.record.data, SIZEOF_SOCKADDR_IN6, address);
	send_record(&e, length < SIZEOF_SOCKADDR_IN6 ? length : SIZEOF_SOCKADDR_IN6);
	end_event(&e, KIND_CONNECT, 0);
}

SEC("lsm/socket_connect")
int bulkhead_conn(__u64 *args)
{
	report_address((void *)args[1], args[2]);
	return 0;
}

// With TCP Fast Open, a send connects the socket without connect(2).
SEC("lsm/socket_sendmsg")
int bulkhead_send(__u64 *args)
{
	struct msghdr *message = (void *)args[1];
	if (BPF_CORE_READ(message, msg_flags) & MSG_FASTOPEN)
		report_address(BPF_CORE_READ(message, msg_name), BPF_CORE_READ(message, msg_namelen));
	return 0;
}
