/* The program whose recordings are kept here: job BLOCKS [stop]
 *
 * Three steps fill a pool of its own and the heap. Then a thread replaces BLOCKS heap blocks of
 * scattered sizes, an allocation fails, and the program exits, or stops to be killed. */
#include <poolscope.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

enum { MIB = 1 << 20, LIVE = 50 };

static void *load_weights(void) { return malloc(3 * MIB); }
static void *grow_cache(int step) { return calloc(step + 1, 1000); }

static void *churn(void *blocks) {
    void *live[LIVE] = {0};
    uint64_t state = 1;
    for (long n = 0; n < (long)blocks; n++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        void **slot = &live[(state >> 33) % LIVE];
        *slot = realloc(*slot, 1 + (state >> 48) % 4000);
    }
    for (int n = 0; n < LIVE; n++) free(live[n]);
    return NULL;
}

static void report(poolscope_pool pool, enum poolscope_kind kind, uint64_t at, uint64_t bytes) {
    poolscope_event event = poolscope_event_of(kind, at, bytes);
    event.stream = 7;
    poolscope_report(pool, &event);
}

int main(int count, char **arguments) {
    poolscope_pool arena = poolscope_pool_named("arena", POOLSCOPE_RECORDER_TOTALS);
    poolscope_label("model", "tiny");
    load_weights();
    report(arena, POOLSCOPE_SEGMENT_RESERVED, 64 * MIB, 16 * MIB);
    for (int number = 0; number < 3; number++) {
        poolscope_span step = poolscope_step(number), phase = poolscope_phase("forward");
        report(arena, POOLSCOPE_ALLOCATE, (64 + 4 * number) * MIB, MIB);
        report(arena, POOLSCOPE_ALLOCATE, 76 * MIB, 2 * MIB);
        grow_cache(number);
        poolscope_end(phase);
        report(arena, POOLSCOPE_FREE, 76 * MIB, 2 * MIB);
        poolscope_end(step);
    }
    poolscope_mark("trained");
    pthread_t thread;
    pthread_create(&thread, NULL, churn, (void *)atol(arguments[1]));
    pthread_join(thread, NULL);
    poolscope_mark("churned");
    poolscope_failed(arena, 8 * MIB);
    if (count > 2) raise(SIGSTOP);
    return 0;
}
