/* A service with a large, bounded cache, and a small leak on an error path.
 * Arguments: the cache's slots, how many requests there are to an error (0 for none), and whether
 * entries take random slots. */
#include <stdlib.h>

#define NOINLINE __attribute__((noinline))

static void **cache;
static unsigned seed = 1;
void *volatile sink;

NOINLINE static void cache_put(int slot) {
    free(cache[slot]);
    cache[slot] = malloc(8192 + rand_r(&seed) % 16384);
}

NOINLINE static void log_error(void) { sink = malloc(800); }

NOINLINE static void render_body(void) {
    sink = malloc(30000);
    free(sink);
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    int slots = atoi(arguments[1]), every = atoi(arguments[2]), is_random = atoi(arguments[3]);
    cache = calloc(slots, sizeof *cache);
    for (int request = 0; request < 60000; request++) {
        render_body();
        cache_put((is_random ? rand_r(&seed) : request) % slots);
        if (every && request % every == 0) log_error();
    }
    return 0;
}
