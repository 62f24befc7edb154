/* Heap churn for benchmarks: churn EVENTS [THREADS]
 *
 * Each thread keeps 10,000 live blocks and replaces a random one at a time.
 * Sizes run from 16 B to 64 KiB, four fifths of them under 256 B. Requests
 * come from 8 call sites, each 12 frames deep. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { LIVE_BLOCKS = 10000, DEPTH = 12, MAX_THREADS = 256 };

static long replacements_per_thread;

static uint64_t next_random(uint64_t *state) {
    *state ^= *state << 13;
    *state ^= *state >> 7;
    *state ^= *state << 17;
    return *state;
}

static size_t draw_size(uint64_t bits) {
    if (bits % 5 != 0) return 16 + (bits >> 8) % 240;
    size_t octave = (size_t)256 << ((bits >> 8) % 8);
    return octave + (bits >> 16) % octave;
}

/* The empty asm keeps the compiler from turning the recursion into a loop. */
#define SITE(n)                                                              \
    static __attribute__((noinline)) char *site_##n(size_t size, int depth) { \
        char *block = depth > 1 ? site_##n(size, depth - 1) : malloc(size);  \
        __asm__ volatile("" : "+r"(block) : "i"(n) : "memory");              \
        return block;                                                        \
    }
SITE(0)
SITE(1)
SITE(2)
SITE(3)
SITE(4)
SITE(5)
SITE(6)
SITE(7)

static char *(*const sites[])(size_t, int) = {site_0, site_1, site_2, site_3,
                                              site_4, site_5, site_6, site_7};

static void *churn(void *seed) {
    uint64_t state = 0x9e3779b97f4a7c15u * ((uintptr_t)seed + 1);
    char *live[LIVE_BLOCKS] = {0};
    for (long i = 0; i < replacements_per_thread; i++) {
        uint64_t bits = next_random(&state);
        char **block = &live[(bits >> 32) % LIVE_BLOCKS];
        free(*block);
        *block = sites[bits % 8](draw_size(next_random(&state)), DEPTH);
        if (!*block) abort();
        **block = 1;
    }
    for (int i = 0; i < LIVE_BLOCKS; i++) free(live[i]);
    return NULL;
}

int main(int argc, char **argv) {
    long events = argc > 1 ? atol(argv[1]) : 0;
    long threads = argc > 2 ? atol(argv[2]) : 1;
    if (events < 2 || threads < 1 || threads > MAX_THREADS) {
        fprintf(stderr, "usage: churn EVENTS [THREADS]\n");
        return 2;
    }
    replacements_per_thread = events / 2 / threads;
    pthread_t others[MAX_THREADS];
    for (long i = 1; i < threads; i++)
        if (pthread_create(&others[i], NULL, churn, (void *)i) != 0) return 1;
    churn(NULL);
    for (long i = 1; i < threads; i++) pthread_join(others[i], NULL);
    printf("%ld events\n", replacements_per_thread * 2 * threads);
    return 0;
}
