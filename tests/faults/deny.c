/* deny CALL,CALL... PROGRAM: runs PROGRAM with those system calls failing, as under a container's seccomp profile. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static const struct {
	const char *name;
	unsigned number;
} CALLS[] = {
	{"process_vm_readv", SYS_process_vm_readv}, {"process_vm_writev", SYS_process_vm_writev},
	{"pidfd_open", SYS_pidfd_open},		    {"pidfd_getfd", SYS_pidfd_getfd},
	{"membarrier", SYS_membarrier},		    {"userfaultfd", SYS_userfaultfd},
};
enum { CALL_COUNT = sizeof CALLS / sizeof *CALLS };

int main(int argc, char **argv)
{
	struct sock_filter rules[2 * CALL_COUNT + 2], *next = rules;
	*next++ = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr));
	for (size_t i = 0; i < CALL_COUNT; i++) {
		if (strstr(argv[1], CALLS[i].name)) {
			*next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, CALLS[i].number, 0, 1);
			*next++ = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM);
		}
	}
	*next++ = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);

	struct sock_fprog filter = {next - rules, rules};
	if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		execvp(argv[2], argv + 2);
	perror("deny");
	return 1;
}
