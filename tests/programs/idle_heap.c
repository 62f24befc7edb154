/* Heaps that keep idle memory in different ways: idle_heap MODE [MIB].
 *
 * It prints its peak RSS in KiB, as the kernel counts it. Each pause gives a census its chance. */
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WORKERS = 8, QUEUE = 4096 };

static size_t burst_bytes = 8 << 20;
static int trims;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t done;

static void *filled(size_t bytes) { return memset(malloc(bytes), 1, bytes); }

__attribute__((noinline)) void *open_session(void) {
    void *session = malloc(1200);
    __asm__ volatile("" ::: "memory");
    return memset(session, 1, 1200);
}

/* Fills many buffers and frees them. A session stays behind after every so many. */
static void burst(size_t least, size_t spread, size_t session_every, unsigned seed) {
    void **last = NULL;
    for (size_t bytes = 0, count = 1; bytes < burst_bytes; count++) {
        size_t size = least + rand_r(&seed) % spread;
        void **buffer = filled(size);
        *buffer = last, last = buffer, bytes += size;
        if (count % session_every == 0) open_session();
    }
    open_session();
    while (last) {
        void **next = *last;
        free(last);
        last = next;
    }
    if (trims) malloc_trim(0);
}

/* The workers go in the order of their numbers, so that every run makes the same requests. */
static void in_turn(unsigned long number, size_t least, size_t spread, size_t session_every) {
    static unsigned turn;
    pthread_mutex_lock(&lock);
    while (turn % WORKERS != number) pthread_cond_wait(&changed, &lock);
    burst(least, spread, session_every, turn++);
    usleep(15000);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    pthread_barrier_wait(&done);
}

static void *take_turn(void *number) {
    in_turn((unsigned long)number, 2048, 6144, 20);
    return NULL;
}

static void *take_large_turns(void *number) {
    for (int round = 0; round < 3; round++) in_turn((unsigned long)number, 20000, 200000, -1);
    return NULL;
}

static void *live_briefly(void *number) {
    burst(2048, 6144, 20, (unsigned long)number);
    return NULL;
}

/* Even threads make messages, and odd ones put them in a cache and free what was there. */
static void *exchange(void *number) {
    static void *queue[QUEUE], *cache[1 << 20];
    static size_t made, taken;
    unsigned seed = (unsigned long)number;
    for (size_t count = 0; count < burst_bytes / 256; count++) {
        size_t size = 64 + rand_r(&seed) % 2000;
        int makes = (unsigned long)number % 2 == 0;
        void *message = !makes ? NULL : count % 8 ? malloc(size) : aligned_alloc(64, size / 64 * 64);
        if (message) memset(message, 1, size / 64 * 64);
        pthread_mutex_lock(&lock);
        while (made - taken == (makes ? QUEUE : 0)) pthread_cond_wait(&changed, &lock);
        if (makes) {
            queue[made++ % QUEUE] = message, message = NULL;
        } else {
            void **place = &cache[rand_r(&seed) % (burst_bytes / 128)];
            message = *place, *place = queue[taken++ % QUEUE];
        }
        if (made - taken == (makes ? 1 : QUEUE - 1)) pthread_cond_broadcast(&changed);
        pthread_mutex_unlock(&lock);
        free(message);
    }
    return NULL;
}

static void in_threads(void *(*work)(void *), int one_by_one) {
    pthread_t threads[WORKERS];
    pthread_barrier_init(&done, NULL, WORKERS);
    for (long at = 0; at < WORKERS; at++) {
        pthread_create(&threads[at], NULL, work, (void *)at);
        if (one_by_one) pthread_join(threads[at], NULL);
    }
    for (int at = 0; at < WORKERS && !one_by_one; at++) pthread_join(threads[at], NULL);
}

static int is(const char *mode, const char *name) { return strcmp(mode, name) == 0; }

int main(int count, char **words) {
    const char *mode = count > 1 ? words[1] : "";
    if (count > 2) burst_bytes = (size_t)atoi(words[2]) << 20;
    trims = is(mode, "trimmed");
    if (is(mode, "one-arena")) mallopt(M_ARENA_MAX, 1);
    if (is(mode, "arenas") || is(mode, "trimmed") || is(mode, "one-arena")) in_threads(take_turn, 0);
    if (is(mode, "large")) in_threads(take_large_turns, 0);
    if (is(mode, "brief")) in_threads(live_briefly, 1);
    if (is(mode, "exchange")) in_threads(exchange, 0);
    if (is(mode, "pinned")) burst(2048, 6144, 20, 1);
    if (is(mode, "top")) {
        /* Freeing a mapped block makes glibc raise its thresholds. */
        free(malloc(burst_bytes));
        free(filled(burst_bytes - 4096));
    }
    if (is(mode, "sparse")) {
        memset(malloc(32 * burst_bytes), 1, burst_bytes);
        memset(calloc(8, burst_bytes), 1, burst_bytes);
    }
    if (is(mode, "aligned")) {
        for (size_t bytes = 0; bytes < burst_bytes; bytes += 4096) memset(memalign(4096, 100), 1, 100);
    }
    if (is(mode, "tiny")) {
        for (size_t bytes = 0; bytes < burst_bytes; bytes += 32) filled(24);
    }
    if (is(mode, "grown")) {
        char *block = NULL;
        for (size_t bytes = 1 << 16; bytes <= burst_bytes; bytes += 1 << 16) {
            block = realloc(block, bytes);
            memset(block + bytes - (1 << 16), 1, 1 << 16);
        }
    }
    if (is(mode, "rests")) burst(20000, 200000, -1, 1), sleep(2);
    usleep(300000);

    char line[128];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (strncmp(line, "VmHWM:", 6) == 0) printf("%ld\n", atol(line + 6));
    return 0;
}
