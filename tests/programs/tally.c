/* tally FILE: three threads allocate and free until FILE's word 3 is set. Thread N asks for
 * 3001 + 16 N bytes, and counts in word N of FILE the calls that have returned. */
#include "check.h"

static uint64_t *words;

static void *work(void *number) {
    size_t n = (size_t)number;
    while (!__atomic_load_n(&words[3], __ATOMIC_RELAXED)) {
        void *block = malloc(3001 + 16 * n);
        __atomic_add_fetch(&words[n], 1, __ATOMIC_RELAXED);
        free(block);
        __atomic_add_fetch(&words[n], 1, __ATOMIC_RELAXED);
    }
    return NULL;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    /* A test that fails does not get to ask for the end. */
    alarm(150);
    words = map_words(argv[1], 4);
    pthread_t threads[3];
    for (size_t n = 0; n < 3; n++) CHECK(pthread_create(&threads[n], NULL, work, (void *)n) == 0);
    for (size_t n = 0; n < 3; n++) pthread_join(threads[n], NULL);
    puts("finished");
    return 0;
}
