/* Does things that an intruder could spoil, and exits with a message at the first sign of that.
 *
 *   fragile PLUGIN JOB...
 *
 * Each job has a thread, and the first has the main one. After SIGTERM each job must finish
 * its turn, and then the program exits with 0. The jobs that wait for SIGUSR1 say when it came. */
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { NAP_MS = 20, MILLION = 1000000 };

static const char *plugin;
static volatile sig_atomic_t is_ending, was_poked;
static atomic_int unfinished;
/* glibc cannot fork safely while it loads a library, so the program keeps its own two apart. */
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

#define REQUIRE(holds) ((holds) ? (void)0 : (fprintf(stderr, "%s: %s, errno %d\n", __func__, #holds, errno), _exit(1)))

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / MILLION;
}

/* A sleep lasts its time, unless SIGTERM ends it. */
#define SLEEP(holds) \
    do { \
        long start = now_ms(); \
        REQUIRE(((holds) && now_ms() - start >= NAP_MS - 1) || is_ending); \
    } while (0)

static void job_nanosleep(void) {
    errno = EDOM;
    SLEEP(nanosleep(&(struct timespec){0, NAP_MS * MILLION}, NULL) == 0 && errno == EDOM);
}

static void job_poll(void) { SLEEP(poll(NULL, 0, NAP_MS) == 0); }

static void job_select(void) { SLEEP(select(0, NULL, NULL, NULL, &(struct timeval){0, NAP_MS * 1000}) == 0); }

static void job_epoll(void) {
    static __thread int set;
    if (!set) set = epoll_create1(0);
    SLEEP(epoll_wait(set, &(struct epoll_event){0}, 1, NAP_MS) == 0);
}

static void job_sigwait(void) {
    sigset_t none;
    sigemptyset(&none);
    SLEEP(sigtimedwait(&none, NULL, &(struct timespec){0, NAP_MS * MILLION}) == -1 && errno == EAGAIN);
}

static void job_semaphore(void) {
    sem_t never;
    sem_init(&never, 0, 0);
    long end = now_ms() + NAP_MS + 1;
    struct timespec until = {end / 1000, end % 1000 * MILLION};
    SLEEP(sem_clockwait(&never, CLOCK_MONOTONIC, &until) == -1 && errno == ETIMEDOUT);
}

static void job_allocate(void) {
    static __thread unsigned char *blocks[64];
    static __thread unsigned dice;
    for (int turn = 0; turn < 200; turn++) {
        dice = dice * 1664525 + 1013904223;
        unsigned index = dice >> 26, bytes = 16 + (dice >> 8) % (turn % 50 ? 2000 : 300000);
        REQUIRE(!blocks[index] || (blocks[index][0] == index && blocks[index][15] == index));
        if (turn % 3) free(blocks[index]), blocks[index] = NULL;
        blocks[index] = memset(turn % 3 == 1 ? calloc(bytes, 1) : realloc(blocks[index], bytes), index, 16);
    }
    REQUIRE(munmap(mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 8192) == 0);
    usleep(1000);
}

static void use_plugin(void) {
    void *library = dlopen(plugin, RTLD_LAZY);
    REQUIRE(library);
    free(((void *(*)(size_t))dlsym(library, "plugin_block"))(100));
    REQUIRE(dlclose(library) == 0);
}

static void job_dlopen(void) {
    pthread_mutex_lock(&loading);
    use_plugin();
    pthread_mutex_unlock(&loading);
    usleep(3000);
}

static void job_fork(void) {
    pthread_mutex_lock(&loading);
    int status, child = fork();
    pthread_mutex_unlock(&loading);
    if (child == 0) {
        alarm(60);
        for (int i = 0; i < 20; i++) free(malloc(100000));
        use_plugin();
        _exit(3);
    }
    while (waitpid(child, &status, 0) != child) REQUIRE(is_ending);
    REQUIRE(WIFEXITED(status) && WEXITSTATUS(status) == 3);
    usleep(5000);
}

static void *brief(void *unused) {
    free(malloc(100000));
    return unused;
}

static void job_threads(void) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, brief, NULL) == 0 && pthread_join(thread, NULL) == 0);
    usleep(2000);
}

/* Never sleeps. Its sums live in vector registers, flags and the red zone. */
__attribute__((target_clones("avx2", "default"))) static double sum(int count) {
    typedef double Four __attribute__((vector_size(32)));
    Four total = {0}, step = {1, 2, 3, 4};
    volatile long turns = 0;
    for (int i = 0; i < count; i++) total += step, turns += i % 3 == 0;
    return total[0] + total[1] + total[2] + total[3] + turns;
}

static void job_compute(void) {
    REQUIRE(sum(3 * MILLION) == 31.0 * MILLION);
    free(malloc(100000));
}

/* Sleeps only where libc holds a lock or has called back. */
static int compare_slowly(const void *a, const void *b) {
    usleep(NAP_MS * 1000);
    return *(const char *)a - *(const char *)b;
}

static void job_callback(void) { qsort((char[]){2, 1}, 2, 1, compare_slowly); }

static void await_poke(int flags) {
    static int ends[2];
    if (!ends[1]) REQUIRE(pipe(ends) == 0);
    char byte;
    int is_interrupted = read(ends[0], &byte, 1) == -1 && errno == EINTR;
    REQUIRE(is_interrupted && (is_ending || (was_poked && !(flags & SA_RESTART))));
    if (was_poked) puts("interrupted");
    was_poked = 0;
}

static void job_interrupt(void) { await_poke(0); }

static void job_restart(void) { await_poke(SA_RESTART); }

static void on_signal(int signal) { *(signal == SIGTERM ? &is_ending : &was_poked) = 1; }

static void *run(void *name) {
#define JOB(own) {#own, job_##own}
    static const struct {
        const char *name;
        void (*turn)(void);
    } jobs[] = {JOB(nanosleep), JOB(poll), JOB(select), JOB(epoll), JOB(sigwait), JOB(semaphore), JOB(allocate),
                JOB(dlopen), JOB(fork), JOB(threads), JOB(compute), JOB(callback), JOB(interrupt), JOB(restart)};
    int index = 0;
    while (strcmp(jobs[index].name, name) != 0) index++;
    sigset_t before = {0}, after = {0};
    pthread_sigmask(SIG_BLOCK, NULL, &before);
    while (!is_ending) jobs[index].turn();
    pthread_sigmask(SIG_BLOCK, NULL, &after);
    REQUIRE(memcmp(&before, &after, 8) == 0);
    if (--unfinished == 0) exit(0);
    for (;;) pause();
}

int main(int count, char **words) {
    plugin = words[1];
    unfinished = count - 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_signal}, NULL);
    int flags = strcmp(words[2], "restart") == 0 ? SA_RESTART : 0;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = flags}, NULL);
    /* SIGCHLD is ignored, so it disturbs nobody unless a tracer lets it. */
    pthread_t thread;
    for (int i = 3; i < count; i++) pthread_create(&thread, NULL, run, words[i]);
    puts("ready");
    run(words[2]);
}
