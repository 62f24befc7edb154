/* Keeps one session of every round. Given an argument, it frees them all before it exits. */

#include "trend_work.h"

static __attribute__((noinline)) void *open_session(void) {
    return used(between(16384, 49152));
}

int main(int argc, char **argv) {
    static void *sessions[ROUNDS];
    (void)argv;
    for (int round = 0; round < ROUNDS; round++) {
        serve_round();
        sessions[round] = open_session();
    }
    for (int round = 0; argc > 1 && round < ROUNDS; round++) free(sessions[round]);
    return 0;
}
