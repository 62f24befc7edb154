/* Serves until it is asked to stop. With `leak`, it keeps 64 KiB every 10 ms, up to 256 MiB.
   A second argument is a number of requests to answer at once, as it starts. */

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BLOCK_BYTES = 64 << 10, MOST_KEPT = 4096 };

static volatile sig_atomic_t is_stopping;
void *kept[MOST_KEPT];

static void stop(int signal) {
    is_stopping = signal;
}

static __attribute__((noinline)) void keep_session(int round) {
    kept[round] = memset(malloc(BLOCK_BYTES), 1, BLOCK_BYTES);
}

static __attribute__((noinline)) void answer_request(void) {
    free(memset(malloc(4000), 1, 4000));
}

int main(int argc, char **argv) {
    int leaks = argc > 1 && strcmp(argv[1], "leak") == 0;
    signal(SIGTERM, stop);
    for (long left = argc > 2 ? atol(argv[2]) : 0; left > 0; left--) free(malloc(16 + left % 997));
    for (int round = 0; !is_stopping && round < 30000; round++) {
        answer_request();
        if (leaks && round < MOST_KEPT) keep_session(round);
        usleep(10000);
    }
    return 0;
}
