/* Times each of 5 million rounds of a free and a malloc. Prints the mean, the 99.99th percentile
 * and the longest, in nanoseconds. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 5000000, LIVE = 10000, STEP_NS = 100, STEPS = 100000 };

static long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

int main(void) {
    static void *volatile live[LIVE];
    static int counts[STEPS];
    unsigned dice = 1;
    long longest = 0, start = now_ns(), before = start;
    for (int round = 0; round < ROUNDS; round++) {
        dice = dice * 1664525 + 1013904223;
        free(live[(dice >> 8) % LIVE]);
        live[(dice >> 8) % LIVE] = malloc(16 + (dice >> 24));
        long after = now_ns(), taken = after - before;
        counts[taken / STEP_NS < STEPS ? taken / STEP_NS : STEPS - 1]++;
        longest = taken > longest ? taken : longest;
        before = after;
    }
    int step = STEPS;
    for (int slower = 0; slower <= ROUNDS / 10000;) slower += counts[--step];
    printf("pauses\tns\t%ld %ld %ld\n", (before - start) / ROUNDS, (step + 1L) * STEP_NS, longest);
    return 0;
}
