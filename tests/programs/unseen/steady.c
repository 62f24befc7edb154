/* Has no leak: it frees its table of 30 MiB and its ring at the end, unless it is told to "die". */
#include "../check.h"
#include <signal.h>

int main(int argc, char **argv) {
    static void *ring[4096];
    void *table = malloc(30 << 20);
    unsigned random = 1;
    for (int i = 0; i < 200000; i++) {
        random = random * 1664525 + 1013904223;
        free(ring[random >> 20]);
        ring[random >> 20] = malloc(16 + (random >> 8 & 2047));
    }
    if (argc > 1 && strcmp(argv[1], "die") == 0) raise(SIGKILL);
    for (int i = 0; i < 4096; i++) free(ring[i]);
    free(table);
    return 0;
}
