/* A library whose one function, NAME, keeps a block. */
#include "../check.h"

static __attribute__((noinline)) void *NAME(size_t size) {
    void *block = malloc(size);
    CHECK(block);
    return block;
}

void *run(size_t size) { return memset(NAME(size), 0, 1); }
