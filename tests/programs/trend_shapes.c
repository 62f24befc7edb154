/* A service with a steady cache, and one more habit, which the argument names. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))
#define REQUESTS 1200

static void *cache[300], *backlog[REQUESTS], *history;
void *volatile sink;

NOINLINE static void cache_put(int request) {
    free(cache[request % 300]);
    cache[request % 300] = malloc(60000);
}

NOINLINE static void lose(size_t bytes) { sink = malloc(bytes); }

NOINLINE static void remember(int request) { history = realloc(history, (request + 1) * 30000); }

NOINLINE static char *reserve_buffer(void) { return sink = malloc(400 << 20); }

int main(int count, char **arguments) {
    if (count != 2) return 2;
    int drains = !strcmp(arguments[1], "drain");
    for (int request = 0; drains && request < REQUESTS; request++) backlog[request] = malloc(100000);
    char *buffer = strcmp(arguments[1], "fill") ? NULL : reserve_buffer();
    for (int request = 0; request < REQUESTS; request++) {
        if (buffer) memset(buffer + request * 100000, 1, 100000), usleep(6000);
        cache_put(request);
        free(backlog[request]);
        if (drains) lose(50000);
        if (!strcmp(arguments[1], "late") && request >= 1000) lose(200000);
        if (!strcmp(arguments[1], "buffer")) remember(request);
    }
    _exit(0);
}
