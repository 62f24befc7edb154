/* Prints where its blocks land and what malloc holds, which a recorder must not change. */
#include "../check.h"

static void *blocks[512];
static uint64_t state = 1, places;
static char *origin;

/* Each depth is a stack that the recorder has not seen before. */
static __attribute__((noinline)) void replace_one(int depth) {
    if (depth > 0) {
        replace_one(depth - 1);
    } else {
        void **block = &blocks[next_random(&state) % 512];
        free(*block);
        *block = malloc(1 + next_random(&state) % (8 << next_random(&state) % 12));
        places = places * 31 + (uint64_t)((char *)*block - origin);
    }
    __asm__ volatile("");
}

static void work(void) {
    for (int round = 0; round < 20000; round++) replace_one(round / 200);
    struct mallinfo2 held = mallinfo2();
    printf("%lx %zu %zu %zu\n", places, held.arena, held.uordblks, held.hblkhd);
    fflush(stdout);
}

int main(void) {
    origin = malloc(7001);
    work();
    pid_t child = fork();
    if (child > 0) await_success(child);
    work();
    return 0;
}
