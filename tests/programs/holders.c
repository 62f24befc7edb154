/* holders ROUNDS [KEPT]: three functions hold known amounts, around ROUNDS of churn.
 *
 * keep_small holds KEPT blocks of 200 bytes to the end, and keep_large 100 of 100,000. Early on,
 * spike holds 50 blocks of 1,000,000 for an instant, which is the peak. */
#include "check.h"

#define SITE(name, size)                                       \
    static __attribute__((noinline)) void *name(void) {        \
        void *block = malloc(size);                            \
        CHECK(block);                                          \
        return block;                                          \
    }
SITE(keep_small, 200)
SITE(keep_large, 100000)
SITE(spike, 1000000)

static void *churned[4096];

static __attribute__((noinline)) void churn(long rounds) {
    static uint64_t state;
    for (long round = 0; round < rounds; round++) {
        void **block = &churned[next_random(&state) % 4096];
        free(*block);
        *block = malloc(16 + next_random(&state) % 200);
    }
}

int main(int argc, char **argv) {
    CHECK(argc >= 2);
    for (long i = argc > 2 ? atol(argv[2]) : 5000; i > 0; i--) keep_small();
    churn(atol(argv[1]) / 10);
    void *spikes[50];
    for (int i = 0; i < 50; i++) spikes[i] = spike();
    for (int i = 0; i < 50; i++) free(spikes[i]);
    for (int i = 0; i < 100; i++) keep_large(), churn(atol(argv[1]) / 100);
    return 0;
}
