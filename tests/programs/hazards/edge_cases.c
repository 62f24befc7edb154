/* Calls that fail or do nothing keep their results and errno. */
#include "../check.h"

int main(void) {
    volatile size_t huge = SIZE_MAX / 2;
    void *block = malloc(7001), *untouched = &block;
    errno = 0;
    CHECK(!malloc(huge) && errno == ENOMEM);
    CHECK(!calloc(huge, 4) && errno == ENOMEM);
    void *volatile same = block;
    CHECK(!realloc(same, huge) && errno == ENOMEM);
    CHECK(!reallocarray(same, huge, 4) && errno == ENOMEM);
    CHECK(posix_memalign(&untouched, 3, 8) == EINVAL && untouched == &block);
    CHECK(malloc_usable_size(block) >= 7001);
    errno = EDOM;
    free(NULL);
    CHECK(!realloc(block, 0));
    /* Enough to fill the spool, wake the sealer and meet new stacks. */
    for (int i = 0; i < 300000; i++) {
        touch(40, 1);
        CHECK(errno == EDOM);
    }
    return 0;
}
