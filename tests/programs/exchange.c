/* exchange THREADS ROUNDS: threads use the whole malloc family, and free each other's blocks. */
#include "check.h"

enum { SHELVES = 512 };
static void *shelves[SHELVES];
static long rounds;

static void *work(void *seed) {
    uint64_t state = (uintptr_t)seed;
    for (long round = 0; round < rounds; round++) {
        size_t size = 1 + next_random(&state) % (round % 997 ? 300 : 20 << 20);
        void **shelf = &shelves[next_random(&state) % SHELVES];
        void *block = __atomic_exchange_n(shelf, NULL, __ATOMIC_ACQ_REL);
        uint64_t choice = next_random(&state) % 12;
        if (choice > 2) free(block);
        switch (choice) {
        case 0: block = realloc(block, size); break;
        case 1: block = reallocarray(block, size, 3); break;
        case 2: block = block ? realloc(block, 0) : NULL; break;
        case 3: block = calloc(size % 5000, 2); break;
        case 4: block = memalign(64, size); break;
        case 5: block = aligned_alloc(256, size); break;
        case 6: CHECK(posix_memalign(&block, 128, size) == 0); break;
        case 7: block = round % 2 ? valloc(size) : pvalloc(size); break;
        default: block = malloc(size - 1);
        }
        free(__atomic_exchange_n(shelf, block, __ATOMIC_ACQ_REL));
    }
    return NULL;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    long count = atol(argv[1]);
    rounds = atol(argv[2]) / count;
    pthread_t threads[64];
    for (long i = 1; i < count; i++) CHECK(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
    work(NULL);
    for (long i = 1; i < count; i++) pthread_join(threads[i], NULL);
    puts("exchanged");
    return 0;
}
