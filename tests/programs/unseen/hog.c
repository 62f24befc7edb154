/* hog MIB [MILLISECONDS]: holds that much in blocks of 64 KiB for that long, and then frees it. */
#include <stdlib.h>
#include <unistd.h>

static void *held[4096];

static __attribute__((noinline)) void fill_cache(int count) {
    for (int i = 0; i < count; i++) held[i] = malloc(65536);
}

int main(int argc, char **argv) {
    int count = atoi(argv[1]) * 16;
    fill_cache(count);
    if (argc > 2) usleep(atoi(argv[2]) * 1000);
    for (int i = 0; i < count; i++) free(held[i]);
    return 0;
}
