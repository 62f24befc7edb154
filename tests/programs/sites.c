/* Call sites whose memory is known, for holding estimates against: `sites MODE [ROUNDS]`. */
#include "check.h"

#define SITE __attribute__((noinline))
/* Keeps the call from being a jump, so that the site has a frame. */
#define KEEP(block) ({ void *kept = (block); CHECK(kept); kept; })

SITE void *small_blocks(void) { return KEEP(malloc(40)); }
SITE void *middle_blocks(void) { return KEEP(calloc(1, 3000)); }
SITE void *wide_blocks(void) { return KEEP(memalign(64, 100000)); }
SITE void *large_block(void) { return KEEP(malloc(30 << 20)); }
SITE void *grown_blocks(void *old, size_t size) { return KEEP(realloc(old, size)); }
SITE void *first(size_t size) { return KEEP(malloc(size)); }
SITE void *second(size_t size) { return KEEP(calloc(1, size)); }
SITE void *third(size_t size) { return KEEP(realloc(NULL, size)); }
SITE void *fourth(size_t size) { return KEEP(aligned_alloc(16, size)); }
SITE void *leak(void) { return KEEP(malloc(200)); }
SITE void *cache(void) { return KEEP(malloc(500)); }

/* The sites take turns in a fixed rhythm, and each ends with more than 10 MiB. */
static void hold(long rounds) {
    for (long round = 0; round < rounds; round++) {
        for (int i = 0; i < 1000; i++) small_blocks();
        for (int i = 0; i < 20; i++) memset(middle_blocks(), 1, 3000);
        memset(wide_blocks(), 1, 100000);
        for (int i = 0; i < 5; i++) memset(grown_blocks(grown_blocks(NULL, 100), 9000), 1, 9000);
        touch(777, 100);
    }
    memset(large_block(), 1, 30 << 20);
}

/* Prints what each site holds. With an even seed, every round takes exactly 512 KiB as the light heap
 * counts, so that a sampler with a fixed stride would always hit the same site. */
static void study(uint64_t seed) {
    uint64_t state = seed * 7919 + 1;
    size_t held[4] = {0};
    for (int round = 0; round < 130; round++) {
#define SIZE(mean) (seed % 2 ? 1 + next_random(&state) % (2 * (mean)) : (mean))
        for (int i = 0; i < 1024; i++) held[0] += malloc_usable_size(first(SIZE(80)));
        for (int i = 0; i < 96; i++) held[1] += malloc_usable_size(second(SIZE(1008)));
        for (int i = 0; i < 4; i++) held[2] += malloc_usable_size(third(SIZE(24560)));
        held[3] += malloc_usable_size(fourth(SIZE(163824)));
        touch(1008, 64);
    }
    printf("%zu %zu %zu %zu\n", held[0], held[1], held[2], held[3]);
}

static void *volatile shared[4096];

/* Frees what other threads made, and resizes in vain. */
static void *exchange(void *seed) {
    uint64_t state = (uintptr_t)seed;
    for (int i = 0; i < 200000; i++) {
        void *block = KEEP(malloc(1 + next_random(&state) % 4000));
        if (i % 3 == 0) block = grown_blocks(block, 1 + next_random(&state) % 8000);
        free(__atomic_exchange_n(&shared[next_random(&state) % 4096], block, __ATOMIC_ACQ_REL));
    }
    return NULL;
}

static void free_shared(void) {
    for (int i = 0; i < 4096; i++) free(shared[i]);
}

int main(int count, char **words) {
    long rounds = count > 2 ? atol(words[2]) : 300;
    if (!strcmp(words[1], "hold")) {
        hold(rounds);
    } else if (!strcmp(words[1], "study")) {
        study(rounds);
    } else if (!strcmp(words[1], "threads")) {
        pthread_t threads[3];
        for (uintptr_t i = 0; i < 3; i++) CHECK(!pthread_create(&threads[i], NULL, exchange, (void *)i));
        for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
        pid_t child = fork();
        if (child == 0) touch(100, 1);
        free_shared();
        if (child != 0) await_success(child);
    } else if (!strcmp(words[1], "fail")) {
        static volatile size_t too_much = SIZE_MAX - 8;
        void *volatile block = large_block();
        CHECK(!malloc(too_much) && errno == ENOMEM && !realloc(block, too_much / 2));
        free(block);
    } else {
        /* A leak of 200 bytes a round, or with `steady` none, beside a cache that is soon full, and
         * much that comes and goes. */
        static void *cached[4096], *passing[256];
        uint64_t state = 1;
        for (long round = 0; round < rounds; round++) {
            if (!strcmp(words[1], "leak")) leak();
            free(cached[round % 4096]);
            cached[round % 4096] = cache();
            for (int i = 0; i < 20; i++) {
                void **place = &passing[next_random(&state) % 256];
                free(*place);
                *place = malloc(1 + next_random(&state) % 2000);
            }
        }
    }
    return 0;
}
