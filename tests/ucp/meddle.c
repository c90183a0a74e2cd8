/* Preloaded, it stages what MEDDLE names: a kernel that gives the wrong pid, or a sender that stops in a direct copy. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

static bool wanted(const char *what)
{
    return !strcmp(getenv("MEDDLE"), what);
}

int getsockopt(int socket, int level, int name, void *value, socklen_t *length)
{
    int result = syscall(SYS_getsockopt, socket, level, name, value, length);
    if (level == SOL_SOCKET && name == SO_PEERCRED && wanted("pid"))
        ((struct ucred *)value)->pid = getpid();
    return result;
}

ssize_t process_vm_writev(pid_t pid, const struct iovec *ours, unsigned long our_count, const struct iovec *theirs,
                          unsigned long their_count, unsigned long flags)
{
    static int calls;
    if (wanted("stop") && !calls++)
        raise(SIGSTOP);
    return syscall(SYS_process_vm_writev, pid, ours, our_count, theirs, their_count, flags);
}

/* The sender is our child. Its stop is awaited here, or we might copy everything before it takes a chunk. */
ssize_t process_vm_readv(pid_t pid, const struct iovec *ours, unsigned long our_count, const struct iovec *theirs,
                         unsigned long their_count, unsigned long flags)
{
    static int chunks;
    if (wanted("stop") && ours[our_count - 1].iov_len >= 4096 && !chunks++)
        waitid(P_PID, pid, &(siginfo_t){0}, WSTOPPED);
    return syscall(SYS_process_vm_readv, pid, ours, our_count, theirs, their_count, flags);
}
