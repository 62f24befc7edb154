/* Holds resident memory in one of several ways, named by its first argument. Most ways end at their
 * peak, and print the kernel's own figures just before. */
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
/* Each of these is a call site that a test looks for. The barrier forbids a tail call. */
#define SITE __attribute__((noinline)) static
#define RETURN(value)                                                                              \
    do {                                                                                           \
        void *result = (value);                                                                    \
        __asm__ volatile("" : : "r"(result) : "memory");                                           \
        return result;                                                                             \
    } while (0)
#define MAP(at, bytes, access, flags) mmap(at, bytes, access, MAP_ANONYMOUS | (flags), -1, 0)
#define FILL(pointer, bytes) memset(pointer, 1, bytes)

enum { RW = PROT_READ | PROT_WRITE };
static char table[6 * MIB];

SITE void *half_touched(void) { RETURN(FILL(malloc(64 * MIB), 24 * MIB)); }
SITE void *small_block(size_t bytes) { RETURN(FILL(malloc(bytes), bytes)); }
SITE void *mapping(size_t bytes) { RETURN(FILL(MAP(0, bytes, RW, MAP_PRIVATE), bytes)); }
SITE void *reservation(void) { RETURN(MAP(0, 1024 * MIB, PROT_NONE, MAP_PRIVATE)); }
SITE void *commit(char *at) { RETURN(FILL(MAP(at, 8 * MIB, RW, MAP_PRIVATE | MAP_FIXED), 8 * MIB)); }
SITE void *regrow(void *old) { RETURN(FILL(mremap(old, MIB, 7 * MIB, MREMAP_MAYMOVE), 7 * MIB)); }
SITE void *extend_break(void) { RETURN(FILL(sbrk(3 * MIB), 3 * MIB)); }
SITE void *share(void) { RETURN(FILL(MAP(0, 5 * MIB, RW, MAP_SHARED), 5 * MIB)); }
SITE void *attach(int id) { RETURN(FILL(shmat(id, 0, 0), 2 * MIB)); }
SITE void *map_file(int file) { RETURN(mmap(0, 4 * MIB, PROT_READ, MAP_SHARED, file, 0)); }
SITE void *spike(size_t bytes) { RETURN(memset(malloc(bytes), 2, bytes)); }

static void read_pages(const volatile char *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 4096) (void)start[at];
}

static void *use_stack(void *barrier) {
    char deep[4 * MIB];
    FILL(deep, sizeof deep);
    __asm__ volatile("" : : "r"(deep) : "memory");
    pthread_barrier_wait(barrier);
    for (;;) pause();
    return NULL;
}

static void every_kind(void) {
    half_touched();
    for (int n = 0; n < 20000; n++) small_block(1000);
    munmap((char *)mapping(16 * MIB) + 4 * MIB, 4 * MIB);
    commit((char *)reservation() + 100 * MIB);
    regrow(MAP(0, MIB, RW, MAP_PRIVATE));
    extend_break();
    share();
    int id = shmget(IPC_PRIVATE, 2 * MIB, 0600);
    attach(id);
    shmctl(id, IPC_RMID, 0);
    int file = open("data", O_RDWR | O_CREAT, 0600);
    if (write(file, FILL(table, sizeof table), 4 * MIB) != 4 * MIB) exit(2);
    read_pages(map_file(file), 4 * MIB);
    /* Memory that is only read is the kernel's one page of zeroes, and is not resident. */
    read_pages(MAP(0, 32 * MIB, RW, MAP_PRIVATE), 32 * MIB);
    pthread_t thread;
    static pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, 0, 2);
    pthread_create(&thread, 0, use_stack, &barrier);
    pthread_barrier_wait(&barrier);
}

/* Frees 40 MiB but for one block in a hundred, which keep the allocator from giving it back. */
static void *leave_idle(void *unused) {
    static void *blocks[40000];
    for (int n = 0; n < 40000; n++) blocks[n] = small_block(1016);
    for (int n = 0; n < 40000; n++)
        if (n % 100 != 99) free(blocks[n]);
    return unused;
}

/* Each of three workers adds 8 MiB to the 48 that they all share. */
static void fork_workers(void) {
    mapping(48 * MIB);
    for (int n = 0; n < 3; n++)
        if (fork() == 0) {
            spike(8 * MIB);
            sleep(2);
            exit(0);
        }
    while (wait(0) > 0) {}
}

static void *map_and_unmap(void *count) {
    for (long n = 0; n < (long)count; n++) {
        char *start = MAP(0, 3 * 4096, RW, MAP_PRIVATE);
        munmap(start + 4096, 4096);
        munmap(start, 4096);
        munmap(start + 2 * 4096, 4096);
    }
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Maps and unmaps 100,000 times in each of some seconds, or as fast as it can if that is slower. */
static void map_at_a_rate(long seconds) {
    double start = now();
    for (long batch = 1; batch <= seconds * 100; batch++) {
        for (int n = 0; n < 1000; n++) munmap(MAP(0, 65536, RW, MAP_PRIVATE), 65536);
        double early = start + (double)batch / 100 - now();
        if (early > 0) usleep((unsigned)(early * 1e6));
    }
}

static void print_status(void) {
    static char text[8192];
    int file = open("/proc/self/status", O_RDONLY);
    if (read(file, text, sizeof text - 1) <= 0) exit(2);
    printf("%ld %ld\n", atol(strstr(text, "VmHWM:") + 6) * 1024, atol(strstr(text, "VmRSS:") + 6) * 1024);
}

int main(int count, char **words) {
    const char *way = count > 1 ? words[1] : "";
    long number = count > 2 ? atol(words[2]) : 0, seconds = count > 3 ? atol(words[3]) : 0;
    pthread_t threads[4];
    if (!strcmp(way, "every-kind")) {
        every_kind();
    } else if (!strcmp(way, "spike")) {
        mapping(8 * MIB);
        free(spike((size_t)number * MIB));
    } else if (!strcmp(way, "idle-here")) {
        leave_idle(0);
    } else if (!strcmp(way, "idle") || !strcmp(way, "trim")) {
        pthread_create(threads, 0, leave_idle, 0);
        pthread_join(threads[0], 0);
        if (!strcmp(way, "trim")) malloc_trim(0);
    } else if (!strcmp(way, "fork")) {
        fork_workers();
    } else if (!strcmp(way, "leak")) {
        for (long n = 0; n < number; n++) mapping(MIB), usleep(5000);
    } else if (!strcmp(way, "race")) {
        for (int n = 0; n < 4; n++) pthread_create(threads + n, 0, map_and_unmap, (void *)number);
        for (int n = 0; n < 4; n++) pthread_join(threads[n], 0);
    } else if (!strcmp(way, "rate")) {
        map_at_a_rate(number);
    } else if (!strcmp(way, "hold")) {
        /* The heap is never quiet, so that each census is worth taking. */
        mapping((size_t)number * MIB);
        for (long n = 0; n < seconds * 100; n++) free(small_block(100)), usleep(10000);
    } else if (!strcmp(way, "early-peak")) {
        char *large = mapping(48 * MIB);
        void *heap = spike(32 * MIB);
        sleep(1);
        munmap(large, 48 * MIB);
        free(heap);
        static void *ring[1024];
        unsigned seed = 1;
        for (long n = 0; n < number; n++) {
            void **place = ring + rand_r(&seed) % 1024;
            free(*place);
            *place = malloc(16 + (size_t)rand_r(&seed) % 4000);
        }
    } else if (!strcmp(way, "closed")) {
        prctl(PR_SET_DUMPABLE, 0);
        mapping(128 * MIB);
    }
    print_status();
    return 0;
}
