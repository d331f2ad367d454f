// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Programs on the kernel's security hooks. They read the kernel's own copies of a call's arguments,
// so no second thread can change those, and they see every way to a hook, 32-bit calls and io_uring
// included. Each returns 0, and so changes no result.

// An LSM program attaches without an error even if the bpf LSM is off. The loader reads this to tell.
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
	if (!modifies(BPF_CORE_READ(file, f_flags)) || !watched(&e, KIND_WRITE) || is_backing_file(file))
		return 0;

	begin(&e);
	struct nameidata *lookup = BPF_CORE_READ(current_task(), nameidata);
	if (lookup)
		send_lookup(&e, BPF_CORE_READ(lookup, dfd), BPF_CORE_READ(lookup, name));
	send_path(&e, RECORD_RESOLVED, path_of(file));
	end(&e, KIND_WRITE, has_type(file, S_IFIFO) ? FLAG_FIFO : 0);
	return 0;
}

#define MAX_KERNEL_STACK (64 * 1024)

SEC("lsm/path_truncate")
int bulkhead_trunc(__u64 *args)
{
	// Before Linux 6.2, O_TRUNC and ftruncate(2) come here too, for a file whose open has been reported.
	// Their path is in that file, and only that of truncate(2) is on the stack.
	const struct path *path;
	bpf_probe_read_kernel(&path, sizeof(path), args);
	__u64 offset = (__u64)path - (__u64)BPF_CORE_READ(current_task(), stack);
	struct event e;
	if (offset >= MAX_KERNEL_STACK || !watched(&e, KIND_WRITE))
		return 0;

	begin(&e);
	send_path(&e, RECORD_RESOLVED, path);
	end(&e, KIND_WRITE, 0);
	return 0;
}

// An attempt that the kernel refuses never reaches the hooks above, so it is taken from the
// result of the lookup. Linux 7.0 renamed that function to do_file_open.
SEC("fexit/do_filp_open")
int bulkhead_failed(__u64 *args)
{
	__u64 result;
	bpf_probe_read_kernel(&result, sizeof(result), &args[3]);
	__u64 error = -result;
	// An open that is interrupted, or finds no reader or device, has passed the file_open hook.
	if (error == 0 || error > MAX_ERRNO || error == EINTR || error == ERESTARTSYS || error == ENXIO)
		return 0;

	struct open_flags *how = (void *)args[2];
	unsigned int flags = BPF_CORE_READ(how, open_flag);
	struct filename *name = (void *)args[1];
	struct event e;
	if (modifies(flags) && watched(&e, KIND_WRITE)) {
		begin(&e);
		send_lookup(&e, args[0], name);
		end(&e, KIND_WRITE, FLAG_BY_NAME | FLAG_FAILED);
		return 0;
	}

	if (flags & FMODE_EXEC && !is_missing(error) && watched(&e, KIND_EXEC)) {
		begin(&e);
		send_lookup(&e, args[0], name);
		end_failed_exec(&e, error);
	}
	return 0;
}

// An exec is sent in two halves. Here the file is still the one that was named, and not its interpreter.
SEC("lsm/bprm_creds_for_exec")
int bulkhead_exec(__u64 *args)
{
	struct linux_binprm *exec = (void *)args[0];
	struct event e;
	if (!watched(&e, KIND_EXEC))
		return 0;

	begin(&e);
	// For execveat(2) with a descriptor, the kernel makes up a name under /dev/fd.
	if (!BPF_CORE_READ(exec, fdpath))
		send_name(&e, BPF_CORE_READ(exec, filename), false);
	send_path(&e, RECORD_RESOLVED, path_of(BPF_CORE_READ(exec, file)));
	count_if_lost(&e, KIND_EXEC);
	return 0;
}

// Here the exec can no longer fail. The arguments are in the new address space, which has one thread.
SEC("lsm/bprm_committed_creds")
int bulkhead_args(__u64 *args)
{
	struct linux_binprm *exec = (void *)args[0];
	struct event e;
	if (watched(&e, KIND_EXEC))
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
	if (length < (int)sizeof(family) || !is_ip(family) || !watched(&e, KIND_CONNECT))
		return;

	begin(&e);
	e.record.type = RECORD_ADDRESS;
	bpf_probe_read_kernel(e.record.data, SIZEOF_SOCKADDR_IN6, address);
	send(&e, length < SIZEOF_SOCKADDR_IN6 ? length : SIZEOF_SOCKADDR_IN6);
	end(&e, KIND_CONNECT, 0);
}

SEC("lsm/socket_connect")
int bulkhead_conn(__u64 *args)
{
	report_address((void *)args[1], args[2]);
	return 0;
}

// TCP Fast Open connects as it sends.
SEC("lsm/socket_sendmsg")
int bulkhead_send(__u64 *args)
{
	struct msghdr *message = (void *)args[1];
	if (BPF_CORE_READ(message, msg_flags) & MSG_FASTOPEN)
		report_address(BPF_CORE_READ(message, msg_name), BPF_CORE_READ(message, msg_namelen));
	return 0;
}
