/* many_blocks COUNT [fail]: keeps COUNT small blocks from two places, and then may fail to get one more. */
#include "check.h"

static __attribute__((noinline)) void keep_key(void) { CHECK(malloc(9)); }
static __attribute__((noinline)) void keep_value(long n) { CHECK(malloc(20 + (size_t)n % 7 * 4)); }

int main(int argc, char **argv) {
    CHECK(argc >= 2);
    for (long n = atol(argv[1]) / 2; n > 0; n--) {
        keep_key();
        keep_value(n);
        if (n % 4 == 0) touch(100, 1);
    }
    volatile size_t too_much = (size_t)1 << 50;
    CHECK(argc == 2 || !malloc(too_much));
    return 0;
}
