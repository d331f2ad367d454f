// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// These are the kernel's types, with only the members that the programs read. The loader finds each
// member's real offset in the running kernel's BTF (CO-RE), so the order here does not matter.

#include <linux/bpf.h>
#include <stdbool.h>

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct {
	int counter;
} atomic_t;

typedef struct {
	__u32 val;
} kuid_t;

struct inode {
	__u16 i_mode;
};

struct qstr {
	const char *name;
};

struct dentry {
	struct dentry *d_parent;
	struct qstr d_name;
	struct inode *d_inode;
};

struct vfsmount {
	struct dentry *mnt_root;
};

struct mount {
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
	struct mnt_namespace *mnt_ns;
};

struct path {
	struct vfsmount *mnt;
	struct dentry *dentry;
};

struct file {
	struct path f_path;
	struct inode *f_inode;
	unsigned int f_flags;
	void *private_data;
};

struct filename {
	const char *name;
};

struct nameidata {
	struct filename *name;
	int dfd;
};

struct open_flags {
	int open_flag;
};

struct fs_struct {
	struct path pwd;
};

struct fdtable {
	unsigned int max_fds;
	struct file **fd;
};

struct files_struct {
	struct fdtable *fdt;
};

struct linux_binprm {
	struct file *file;
	const char *filename;
	const char *interp;
	const char *fdpath;
	unsigned long p;
	int argc;
};

struct msghdr {
	void *msg_name;
	int msg_namelen;
	unsigned int msg_flags;
};

struct in6_addr {
	__u8 bytes[16];
};

// This is the first member of struct sock.
struct sock_common {
	__u16 skc_family;
	__u16 skc_dport;
	__u32 skc_daddr;
	struct in6_addr skc_v6_daddr;
};

struct socket {
	struct sock *sk;
};

struct pt_regs___x86 {
	unsigned long di, si, dx, r10, r8, orig_ax;
};

struct pt_regs___arm64 {
	__u64 orig_x0;
	__s32 syscallno;
};

struct mm_struct {
	unsigned long arg_start;
};

struct kernfs_node {
	__u64 id;
};

struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
};

struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
};

struct css_set {
	struct cgroup_subsys_state *subsys[1];
	struct cgroup *dfl_cgrp;
};

struct upid {
	int nr;
	struct pid_namespace *ns;
};

struct pid {
	unsigned int level;
	struct upid numbers[1];
};

struct cred {
	kuid_t uid;
};

struct seccomp {
	atomic_t filter_count;
};

struct task_struct {
	void *stack;
	struct mm_struct *mm;
	struct task_struct *real_parent;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	const struct cred *cred;
	const struct cred *real_cred;
	struct nameidata *nameidata;
	struct fs_struct *fs;
	struct files_struct *files;
	struct css_set *cgroups;
	struct seccomp seccomp;
};

#pragma clang attribute pop

enum cgroup_subsys_id { devices_cgrp_id };

// These have the same values on x86-64 and arm64.
#define O_ACCMODE 03
#define O_CREAT 0100
#define O_TRUNC 01000
#define O_PATH 010000000
#define FMODE_EXEC 0x20
#define S_IFMT 0170000
#define S_IFIFO 0010000
#define S_IFSOCK 0140000
#define AT_FDCWD -100
#define MSG_FASTOPEN 0x20000000
#define AF_INET 2
#define AF_INET6 10
#define PATH_MAX 4096
#define ENOENT 2
#define EINTR 4
#define ENXIO 6
#define EACCES 13
#define ENOTDIR 20
#define EINPROGRESS 115
#define ERESTARTSYS 512
#define MAX_ERRNO 4095
#define MNT_NS_INTERNAL ((void *)-22L)
