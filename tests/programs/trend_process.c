/* Ways for a process to grow that its heap's live bytes do not show. The argument names one. */

#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SITE static __attribute__((noinline))

enum { ROUNDS = 200, ROUND_US = 20000, PIECE = 256 << 10, WORKERS = 10, BUFFERS = 100 };

static void *volatile sink;

SITE char *map_piece(size_t bytes) {
    return sink = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

SITE void keep_reply(void) {
    sink = memset(malloc(40000), 1, 40000);
}

/* A request that leaves nothing behind. */
static void serve(void) {
    for (int block = 0; block < 4; block++) free(sink = malloc(2000));
    usleep(ROUND_US);
}

/* Each worker has an arena of its own, and a pin above the buffers that it frees. */
static void *burst(void *trims) {
    void *buffers[BUFFERS];
    for (int at = 0; at < BUFFERS; at++) buffers[at] = memset(malloc(40000), 1, 40000);
    sink = malloc(64);
    for (int at = 0; at < BUFFERS; at++) free(buffers[at]);
    if (trims) malloc_trim(0);
    pause();
    return 0;
}

int main(int argc, char **argv) {
    const char *way = argc > 1 ? argv[1] : "";
#define IS(name) (strcmp(way, name) == 0)
    pid_t child = IS("worker") ? fork() : -1;
    size_t table_bytes = child > 0 ? 64 << 20 : 4 << 20;
    sink = memset(malloc(table_bytes), 1, table_bytes);
    char *reserve = IS("reserve") ? map_piece(1 << 30) : 0;
    for (int round = 0; round < ROUNDS; round++) {
        pthread_t thread;
        if (IS("mappings")) memset(map_piece(PIECE), 1, PIECE);
        if (IS("untouched")) map_piece(PIECE);
        if (reserve) memset(reserve + round * PIECE, 1, PIECE);
        if (child == 0) keep_reply();
        if ((IS("arenas") || IS("trimmed")) && round % (ROUNDS / WORKERS) == 0)
            pthread_create(&thread, 0, burst, IS("trimmed") ? &thread : 0);
        serve();
    }
    if (child > 0) wait(0);
    return 0;
}
