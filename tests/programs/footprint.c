/* Makes memory resident in the way that its first argument names. Sizes are in MiB.
 *
 *   heap N, mapped N   take N in small blocks or in mappings, hold it for a moment, and exit
 *   hog N              take N in small blocks, say so, and wait to be killed
 *   climb N            map up to N bit by bit, until something kills it
 *   untouched N        ask malloc for N, and touch a sixteenth of it
 *   tidy N             take N in small blocks, and free them all just before the end
 *   workers N          fill N, and share it with three forked workers
 *   leak, steady       serve requests; the first loses a mapping on each, the second unmaps it
 *   retain, trim       threads take turns at a burst; the second calls malloc_trim after each
 *
 * A program that ends by itself prints the kernel's peak RSS in bytes. */

#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define OWN __attribute__((noinline, noclone))

static void *volatile sink;

OWN static void fill_cache(size_t mib) {
    for (size_t i = 0; i < mib * 16; i++) sink = memset(malloc(MIB / 16), 1, MIB / 16);
}

/* The block above them keeps their pages in the heap. */
OWN static void fill_and_free(size_t mib) {
    void **list = NULL;
    for (size_t i = 0; i < mib * 16; i++) {
        void **block = memset(malloc(MIB / 16), 1, MIB / 16);
        *block = list, list = block;
    }
    sink = malloc(MIB / 16);
    for (void **next; list; list = next) next = *list, free(list);
}

OWN static void *map_table(size_t bytes) {
    void *table = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (table == MAP_FAILED) exit(2);
    return sink = memset(table, 1, bytes);
}

static void serve(int leaks) {
    fill_cache(8);
    for (int request = 0; request < 700; request++) {
        void *volatile scratch = memset(malloc(2000), 1, 2000);
        void *table = map_table(MIB / 8);
        usleep(8000);
        if (!leaks) munmap(table, MIB / 8);
        free(scratch);
    }
}

enum { THREADS = 12, TURNS = 240, BLOCKS = 200, BLOCK_BYTES = 40000 };
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int turn, trims;

/* More and more threads get turns. Each keeps one block above its burst, so its arena stays large. */
static void *take_turns(void *number) {
    void *volatile pin = NULL;
    pthread_mutex_lock(&lock);
    while (turn < TURNS) {
        if (turn % (1 + turn * THREADS / TURNS) != (long)number) {
            pthread_cond_wait(&changed, &lock);
            continue;
        }
        void *volatile burst[BLOCKS];
        for (int i = 0; i < BLOCKS; i++) burst[i] = memset(malloc(BLOCK_BYTES), 1, BLOCK_BYTES);
        if (!pin) pin = malloc(2000);
        for (int i = 0; i < BLOCKS; i++) free(burst[i]);
        if (trims) malloc_trim(0);
        usleep(20000);
        turn++;
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void print_peak(void) {
    char line[200];
    long kib;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (sscanf(line, "VmHWM: %ld", &kib) == 1) printf("%ld\n", kib * 1024);
}

int main(int count, char **words) {
    const char *mode = words[1];
    size_t mib = count > 2 ? (size_t)atoi(words[2]) : 0;
    if (!strcmp(mode, "heap")) {
        fill_cache(mib);
    } else if (!strcmp(mode, "mapped")) {
        map_table(mib * MIB);
    } else if (!strcmp(mode, "hog")) {
        fill_cache(mib);
        fclose(fopen("filled", "w"));
        sleep(120);
    } else if (!strcmp(mode, "climb")) {
        fill_cache(8);
        for (size_t i = 0; i < mib; i++, usleep(10000)) map_table(MIB);
    } else if (!strcmp(mode, "untouched")) {
        sink = memset(malloc(mib * MIB), 1, mib * MIB / 16);
    } else if (!strcmp(mode, "tidy")) {
        fill_and_free(mib);
    } else if (!strcmp(mode, "workers")) {
        fill_cache(mib);
        for (int worker = 0; worker < 3; worker++)
            if (fork() == 0) exit((int)sleep(2));
        while (wait(NULL) > 0) continue;
    } else if (!strcmp(mode, "leak") || !strcmp(mode, "steady")) {
        serve(!strcmp(mode, "leak"));
    } else {
        pthread_t threads[THREADS];
        trims = !strcmp(mode, "trim");
        mallopt(M_ARENA_MAX, 2 * THREADS);
        for (long i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, take_turns, (void *)i);
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    }
    if (mib) usleep(400000);
    print_peak();
    return 0;
}
