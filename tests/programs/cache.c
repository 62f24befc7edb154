/* cache ROUNDS: a cache of 20,000 blocks, too many for a small budget to list, whose entries are
 * replaced at random; and beside it a leak of one smaller block in every 20 rounds. */
#include "check.h"

enum { ENTRIES = 20000 };

static __attribute__((noinline)) void put(void **entry, size_t size) {
    free(*entry);
    CHECK(*entry = malloc(size));
}

static __attribute__((noinline)) void leak(void) { CHECK(malloc(100)); }

int main(int argc, char **argv) {
    static void *cache[ENTRIES];
    static uint64_t state;
    CHECK(argc == 2);
    for (int i = 0; i < ENTRIES; i++) put(&cache[i], 300);
    for (long round = 0; round < atol(argv[1]); round++) {
        put(&cache[next_random(&state) % ENTRIES], 300 + next_random(&state) % 2000);
        if (round % 20 == 0) leak();
    }
    return 0;
}
