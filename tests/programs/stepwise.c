/* stepwise EVENTS: makes that many events and says so. Then it keeps 1 MiB more for each line of its standard input. */
#include "check.h"

static __attribute__((noinline)) void keep(void) { CHECK(malloc(1 << 20)); }

int main(int argc, char **argv) {
    CHECK(argc == 2);
    for (long round = atol(argv[1]) / 2; round > 0; round--) free(malloc(16 + (size_t)round % 500));
    keep();
    CHECK(write(1, "ready\n", 6) == 6);
    for (char letter; read(0, &letter, 1) == 1;) {
        for (int round = 0; round < 100; round++) free(malloc(64));
        keep();
        CHECK(write(1, "kept\n", 5) == 5);
    }
    return 0;
}
