/* Runs into a limit of 128 MiB, then into one of 1 GiB, and then fails with room under its limit. */
#include "check.h"
#include <sys/resource.h>

static void limit(rlim_t bytes) { CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){bytes, RLIM_INFINITY}) == 0); }

int main(void) {
    limit(128 << 20);
    while (malloc(100000)) {}
    limit(1 << 30);
    CHECK(!malloc(2ul << 30));
    limit(1ul << 62);
    CHECK(!malloc(1ul << 61));
    return 1;
}
