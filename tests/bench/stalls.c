/* stalls THREADS HEAP_MIB NAP_US: each thread allocates and naps in a loop, beside a heap of which
 * every other block is free. At SIGUSR1 it prints the longest turn of any thread since the last one,
 * and what a malloc and a free cost now, both in nanoseconds. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK_BYTES = 240, PAIRS = 100000, TRIALS = 20 };

static atomic_long longest;
static atomic_int is_asked;
static int nap_us;
static void *volatile sink;

static long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void answer(void) {
    long stall = longest, least = 1L << 60;
    for (int trial = 0; trial < TRIALS; trial++) {
        long start = now_ns();
        for (int pair = 0; pair < PAIRS; pair++) free(sink = malloc(BLOCK_BYTES));
        long taken = now_ns() - start;
        least = taken < least ? taken : least;
    }
    longest = 0;
    printf("%ld %.3f\n", stall, (double)least / PAIRS);
    fflush(stdout);
}

static void *work(void *is_first) {
    for (;;) {
        long start = now_ns();
        void *volatile block = malloc(20000);
        free(block);
        if (nap_us) usleep(nap_us);
        for (volatile int spin = 0; !nap_us && spin < 10000; spin++) continue;
        long taken = now_ns() - start;
        if (taken > longest) longest = taken;
        if (is_first && atomic_exchange(&is_asked, 0)) answer();
    }
}

static void ask(int signal) { is_asked = signal; }

int main(int count, char **words) {
    if (count != 4) return 2;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    signal(SIGUSR1, ask);
    nap_us = atoi(words[3]);
    size_t blocks = (atol(words[2]) << 20) / BLOCK_BYTES;
    void **heap = malloc(blocks * sizeof *heap);
    for (size_t i = 0; i < blocks; i++) sink = heap[i] = malloc(BLOCK_BYTES);
    for (size_t i = 0; i < blocks; i += 2) free(heap[i]);
    /* glibc sorts freed blocks during later calls, which would count as stalls. */
    for (size_t i = 0; i < blocks / 5000; i++) free(sink = malloc(20000));
    pthread_t thread;
    for (int i = 1; i < atoi(words[1]); i++) pthread_create(&thread, NULL, work, NULL);
    answer();
    work(&thread);
}
