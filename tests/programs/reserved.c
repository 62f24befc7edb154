/* reserved THREADS: grows, fragments and shrinks the heap. At each quiet moment it allocates 12,345
 * bytes, and prints what glibc says that it holds. */
#include "check.h"

enum { BLOCKS = 30000, STAGES = 5 };
static pthread_barrier_t barrier;

static void *work(void *seed) {
    uint64_t state = (uintptr_t)seed;
    void **blocks = calloc(BLOCKS, sizeof *blocks);
    for (int stage = 0; stage < STAGES; stage++) {
        for (int i = 0; i < BLOCKS; i++) {
            size_t size = i % 5000 ? 16 + next_random(&state) % 6000 : 3 << 20;
            int keeps = stage == 0 || stage == 3 || (stage == 1 && i % 50 == 0) || (stage == 2 && i < 500);
            if (keeps) blocks[i] = realloc(blocks[i], size | 2);
            if (!keeps) free(blocks[i]), blocks[i] = NULL;
        }
        if (pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD) {
            if (stage == 2) malloc_trim(0), usleep(20000);
            void *probe = malloc(12345);
            struct mallinfo2 info = mallinfo2();
            printf("%zu\n", info.arena + info.hblkhd);
            free(probe);
        }
        pthread_barrier_wait(&barrier);
    }
    return blocks;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    long count = atol(argv[1]);
    pthread_t threads[64];
    pthread_barrier_init(&barrier, NULL, (unsigned)count);
    for (long i = 1; i < count; i++) CHECK(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
    work(NULL);
    for (long i = 1; i < count; i++) pthread_join(threads[i], NULL);
    return 0;
}
