/* A service with a cache that levels off, and a leak beside it: service [SECONDS] */
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { CACHED = 600 };

static void *cache[CACHED];

static void cache_page(int key) {
    free(cache[key % CACHED]);
    cache[key % CACHED] = memset(malloc(60000), 1, 60000);
}

static void remember_session(void) { memset(malloc(6000), 1, 6000); }

int main(int count, char **arguments) {
    time_t end = time(NULL) + (count > 1 ? atoi(arguments[1]) : 60);
    for (int request = 0; time(NULL) < end; request++) {
        cache_page(request);
        remember_session();
        usleep(2000);
    }
    return 0;
}
