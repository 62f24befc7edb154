/* sandbox HOW FILTER [PROGRAM...]: confines itself with seccomp, and then allocates or runs PROGRAM.
 *
 * HOW is prctl, syscall, strict, unnoticed (by an instruction of its own, which no hook sees), or
 * clockless (no filter, but reading the processor's clock is forbidden).
 * FILTER is what stays allowed:
 *   least       what this program and glibc's malloc need
 *   documented  that, and the calls that docs/coverage.md lists for hooks
 *   errors      as least, but other calls fail instead of killing
 *   launcher    as least, and what it takes to load a program
 *   most        all but ptrace and process_vm_readv */
#include "../check.h"
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static struct sock_filter rules[200] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
static unsigned short length = 1;
static int is_confined, has_worked;

static void rule(unsigned action, const long *calls) {
    for (; *calls >= 0; calls++) {
        rules[length++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (unsigned)*calls, 0, 1);
        rules[length++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, action);
    }
}
#define ALLOW(...) rule(SECCOMP_RET_ALLOW, (long[]){__VA_ARGS__, -1})

static long unnoticed_seccomp(long operation, long flags, void *program) {
    long result = SYS_seccomp;
    __asm__ volatile("syscall" : "+a"(result) : "D"(operation), "S"(flags), "d"(program) : "rcx", "r11", "memory");
    return result;
}

static void confine(const char *how, const char *filter) {
    unsigned otherwise = SECCOMP_RET_KILL_PROCESS;
    ALLOW(SYS_write, SYS_brk, SYS_mprotect, SYS_clone, SYS_set_robust_list, SYS_wait4, SYS_exit_group);
    if (!strcmp(filter, "documented"))
        ALLOW(SYS_futex, SYS_clock_gettime, SYS_gettid, SYS_getpid, SYS_rt_sigprocmask, SYS_mmap, SYS_munmap);
    if (!strcmp(filter, "launcher"))
        ALLOW(SYS_execve, SYS_access, SYS_openat, SYS_read, SYS_pread64, SYS_fstat, SYS_newfstatat, SYS_close, SYS_mmap,
              SYS_munmap, SYS_arch_prctl, SYS_set_tid_address, SYS_prlimit64, SYS_getrandom, 334 /* rseq */);
    if (!strcmp(filter, "errors")) otherwise = SECCOMP_RET_ERRNO | EPERM;
    if (!strcmp(filter, "most")) {
        rule(SECCOMP_RET_KILL_PROCESS, (long[]){SYS_ptrace, SYS_process_vm_readv, -1});
        otherwise = SECCOMP_RET_ALLOW;
    }
    rules[length++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, otherwise);
    struct sock_fprog program = {length, rules};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    /* libseccomp asks like this whether the kernel has the call. */
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, NULL) == -1 && errno == EFAULT);
    if (!strcmp(how, "prctl")) CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
    if (!strcmp(how, "syscall")) CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) == 0);
    if (!strcmp(how, "unnoticed")) CHECK(unnoticed_seccomp(SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) == 0);
    if (!strcmp(how, "clockless")) CHECK(prctl(PR_SET_TSC, PR_TSC_SIGSEGV) == 0);
    if (!strcmp(how, "strict")) CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) == 0);
}

/* Its frame spans pages that no earlier stack has reached. */
static __attribute__((noinline)) void deep_work(long count) {
    volatile char frame[40000];
    frame[0] = 0;
    touch(7001, count);
    (void)frame[0];
}

/* It never ends, because that would take calls of libc's that the filter does not allow. */
static void *work_when_confined(void *unused) {
    __atomic_store_n(&has_worked, -1, __ATOMIC_RELEASE);
    while (!__atomic_load_n(&is_confined, __ATOMIC_ACQUIRE)) {}
    deep_work(1000);
    __atomic_store_n(&has_worked, 1, __ATOMIC_RELEASE);
    for (;;) {}
    return unused;
}

int main(int argc, char **argv) {
    CHECK(argc >= 3);
    if (!strcmp(argv[1], "none")) return touch(7001, 5), write(1, "done\n", 5) != 5;
    int is_strict = !strcmp(argv[1], "strict"), is_noticed = strcmp(argv[1], "unnoticed");
    int has_thread = argc == 3 && (!strcmp(argv[1], "syscall") || !is_noticed);
    void *library = dlopen("./plugin.so", RTLD_NOW);
    CHECK(library && mallopt(M_ARENA_MAX, 1) && mallopt(M_TRIM_THRESHOLD, 1 << 30));
    void *(*run)(size_t) = (void *(*)(size_t))dlsym(library, "run");
    touch(100000, 1);
    pthread_t thread;
    if (has_thread) CHECK(pthread_create(&thread, NULL, work_when_confined, NULL) == 0);
    while (has_thread && !__atomic_load_n(&has_worked, __ATOMIC_ACQUIRE)) {}

    confine(argv[1], argv[2]);
    if (argc > 3) return execv(argv[3], argv + 3);
    __atomic_store_n(&is_confined, 1, __ATOMIC_RELEASE);
    while (has_thread && __atomic_load_n(&has_worked, __ATOMIC_ACQUIRE) != 1) {}
    /* This is more than a spool holds. */
    deep_work(has_thread ? 199000 : 200000);
    if (is_noticed) {
        run(9001);
        volatile size_t too_much = (size_t)1 << 63;
        CHECK(!malloc(too_much));
    }
    if (is_noticed && !is_strict && !has_thread) {
        pid_t child = fork();
        if (child == 0) touch(7001, 5), _exit(0);
        await_success(child);
    }
    CHECK(write(1, "done\n", 5) == 5);
    if (is_strict) syscall(SYS_exit, 0);
    return 0;
}
