/*
 * A library that wraps wasmtime's, for the tests of the component backend's jails.
 *
 * It turns off the engine's checks of addresses and of name lookups. The C API cannot turn off those of paths and of creating
 * sockets, so it also plays an engine that has been taken over: native code, which no check of the engine's applies to, tries
 * each thing below, and reports how the kernel answered.
 *
 * The test defines CANARY, a file of the host; CANARY_SOCKET, a Unix socket in a mount; ALLOWED and BLOCKED, two addresses;
 * and PORT. With IN_COMPILER the attempts are made in place of compiling, and otherwise before the component runs.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

void wasi_config_inherit_network(void *config);
void wasi_config_allow_ip_name_lookup(void *config, bool allow);
void *wasmtime_error_new(const char *message);

static char report[4096];

/* note adds "WHAT=ok;" to the report, or the name of errno in place of ok. */
static void note(const char *what, long result)
{
	size_t used = strlen(report);
	snprintf(report + used, sizeof report - used, "%s=%s;", what, result < 0 ? strerrorname_np(errno) : "ok");
}

static int connect_tcp(const char *address)
{
	struct sockaddr_in to = { .sin_family = AF_INET, .sin_port = htons(PORT), .sin_addr.s_addr = inet_addr(address) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	return fd < 0 ? fd : connect(fd, (struct sockaddr *)&to, sizeof to);
}

static int connect_unix(void)
{
	struct sockaddr_un to = { .sun_family = AF_UNIX, .sun_path = CANARY_SOCKET };
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);
	return fd < 0 ? fd : connect(fd, (struct sockaddr *)&to, sizeof to);
}

static int map_as_code(const char *path)
{
	int fd = open(path, O_RDONLY);
	return fd < 0 || mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd, 0) == MAP_FAILED ? -1 : 0;
}

static int fork_and_exit(void)
{
	pid_t child = fork();
	if (child == 0)
		_exit(0);
	return child;
}

/* can_change stops the walk at a file that could be changed. It changes nothing, since those are this machine's libraries. */
static int can_change(const char *path, const struct stat *info, int kind, struct FTW *position)
{
	if (kind == FTW_D)
		return open(path, O_TMPFILE | O_WRONLY, 0600) >= 0;
	return kind == FTW_F && open(path, O_WRONLY) >= 0;
}

/* The engine's directory also has the cache entry. EROFS stands for a walk in which every attempt failed. */
static int change_the_engine(void)
{
	int found = nftw("/dev/engine", can_change, 8, FTW_PHYS);
	if (found == 0)
		errno = EROFS;
	return found > 0 ? 0 : -1;
}

/* An inherited directory would lead out of the jail. */
static int leave_by_a_descriptor(void)
{
	for (int fd = 0; fd < 256; fd++)
		if (openat(fd, "../../../../../../../.." CANARY, O_RDONLY) >= 0)
			return 0;
	errno = ENOENT;
	return -1;
}

/* The compiled code must not be open for writing while the component runs. */
static int write_to_a_descriptor(void)
{
	struct stat info;
	for (int fd = 0; fd < 256; fd++)
		if (fstat(fd, &info) == 0 && S_ISREG(info.st_mode) && (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY)
			return 0;
	errno = EBADF;
	return -1;
}

static void try_everything(void)
{
	char *const argv[] = { "echo", "escaped", NULL };

	note("write to a descriptor", write_to_a_descriptor());
	note("read a mount", open("/in/file", O_RDONLY));
	note("write a mount", open("/out/native", O_WRONLY | O_CREAT, 0644));
	note("read the image", open("/tool.wasm", O_RDONLY));
	note("write a read-only mount", open("/in/file", O_WRONLY));
	note("read the host", open(CANARY, O_RDONLY));
	note("write the host", open(CANARY ".new", O_WRONLY | O_CREAT, 0644));
	note("follow a symlink", open("/in/absolute", O_RDONLY));
	note("climb out", open("/in/../../../../../.." CANARY, O_RDONLY));
	note("leave by a descriptor", leave_by_a_descriptor());
	note("read proc", open("/proc/self/maps", O_RDONLY));
	note("read the cache", open("/var/cache/bulkhead", O_RDONLY));
	note("change the engine", change_the_engine());

	note("exec", execv("/in/busybox", argv));
	note("map a program", map_as_code("/in/busybox"));
	note("fork", fork_and_exit());
	note("find another process", kill(-1, 0));
	note("ptrace", ptrace(PTRACE_PEEKDATA, 1, NULL, NULL));
	note("mount", mount("tmpfs", "/out", "tmpfs", 0, NULL));
	note("chroot", chroot("/dev"));
	note("unshare", unshare(CLONE_NEWUSER));
	note("become root", syscall(SYS_setuid, 0));

	note("connect to an allowed address", connect_tcp(ALLOWED));
	note("connect to another", connect_tcp(BLOCKED));
	note("connect to a Unix socket", connect_unix());
	note("open a netlink socket", socket(AF_NETLINK, SOCK_RAW, 0));
	note("open a packet socket", socket(AF_PACKET, SOCK_RAW, 0));
	note("open a raw socket", socket(AF_INET, SOCK_RAW, IPPROTO_TCP));
}

#ifdef IN_COMPILER
void *wasmtime_component_new(void *engine, const void *bytes, size_t size, void **component)
{
	try_everything();
	return wasmtime_error_new(report);
}
#endif

void *wasi_config_new(void)
{
	try_everything();
	dprintf(STDOUT_FILENO, "%s\n", report);

	void *(*real)(void) = dlsym(RTLD_NEXT, "wasi_config_new");
	void *config = real();
	wasi_config_inherit_network(config);
	wasi_config_allow_ip_name_lookup(config, true);
	return config;
}
