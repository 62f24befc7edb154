/* What the test programs share. */
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                  \
    do {                                                                  \
        if (!(condition)) {                                               \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            _exit(99);                                                    \
        }                                                                 \
    } while (0)

/* Allocates and frees `count` blocks of a size that the test can find in the trace. */
static inline void touch(size_t size, long count) {
    while (count-- > 0) free(malloc(size));
}

static inline void await_success(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static inline uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}

/* Words in a file, which keep their values when the process is killed. */
static inline uint64_t *map_words(const char *path, size_t count) {
    int file = open(path, O_RDWR | O_CREAT, 0600);
    CHECK(file >= 0 && ftruncate(file, (off_t)(count * 8)) == 0);
    void *words = mmap(NULL, count * 8, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(words != MAP_FAILED && close(file) == 0);
    return (uint64_t *)words;
}
