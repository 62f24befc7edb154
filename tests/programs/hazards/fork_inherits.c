/* A forked child frees what it inherited, while the parent's other thread allocates. */
#include "../check.h"
#include <sys/syscall.h>

static volatile int is_done;

static void *work(void *unused) {
    while (!is_done) touch(64, 100), usleep(50);
    return unused;
}

int main(void) {
    void *inherited = malloc(5 << 20);
    /* A raw clone runs no fork handler. */
    pid_t child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    pthread_t thread;
    if (child) await_success(child), pthread_create(&thread, NULL, work, NULL);
    for (int i = 0; i < 20 && child; i++)
        if ((child = fork())) await_success(child);
    if (!child) {
        free(inherited);
        touch(7001, 3);
        _exit(0);
    }
    is_done = 1;
    return pthread_join(thread, NULL);
}
