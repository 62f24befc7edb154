/* What the trend programs share: a server's round of requests, with buffers of random sizes. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 300, REQUESTS = 100, TABLE_ENTRIES = 400 };

static uint64_t state = 88172645463325252u;

static size_t between(size_t low, size_t high) {
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    return low + state % (high - low);
}

/* A block that the compiler cannot do without. A macro, so that each caller is its own call site. */
#define used(size) fill(malloc(size))

static __attribute__((noinline)) void *fill(void *block) {
    if (!block) abort();
    memset(block, 1, 64);
    __asm__ volatile("" : : "r"(block) : "memory");
    return block;
}

/* Serves requests, and replaces some entries of a table that fills up during the first rounds. */
static __attribute__((noinline)) void serve_round(void) {
    static void *table[TABLE_ENTRIES];
    void *buffers[REQUESTS];
    for (int entry = 0; entry < 40; entry++) {
        size_t slot = between(0, TABLE_ENTRIES);
        free(table[slot]);
        table[slot] = used(4096);
    }
    for (int request = 0; request < REQUESTS; request++) buffers[request] = used(between(256, 32768));
    for (int request = 0; request < REQUESTS; request++) free(buffers[request]);
}
