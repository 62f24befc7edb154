/* Calls an allocator by its own names, and prints how many blocks it has asked for. Every size is
 * from 7,001 to 7,099, and only the block of 7,099 bytes stays. */
#include "../check.h"
#include <dlfcn.h>

static int count;

static void *call(const char *name, size_t a, size_t b, size_t c, size_t d, size_t e) {
    void *(*function)(size_t, size_t, size_t, size_t, size_t) = dlsym(RTLD_DEFAULT, name);
    CHECK(function);
    return function(a, b, c, d, e);
}

#define ARGUMENTS(a, b, c, d, e, ...) (size_t)(a), (size_t)(b), (size_t)(c), (size_t)(d), (size_t)(e)
#define CALL(name, ...) call(name, ARGUMENTS(__VA_ARGS__, 0, 0, 0, 0, 0))
#define MAKE(name, ...) (count++, CALL(name, __VA_ARGS__))

static void with_tcmalloc(void) {
    void *block;
    CALL("tc_free", MAKE("tc_realloc", MAKE("tc_malloc", 7001), 7002));
    free(MAKE("tc_calloc", 10, 701));
    CALL("tc_delete", MAKE("tc_new", 7003));
    CALL("tc_free", MAKE("tc_memalign", 64, 7004));
    CHECK((int)(size_t)MAKE("tc_posix_memalign", &block, 64, 7005) == 0);
    CALL("tc_cfree", block);
    MAKE("tc_malloc", 7099);
}

static void with_mimalloc(void) {
    static char text[7050];
    memset(text, 'a', sizeof text - 1);
    CALL("mi_free", MAKE("mi_reallocn", MAKE("mi_malloc", 7001), 10, 702));
    free(MAKE("mi_zalloc_aligned", 7002, 64));
    CALL("mi_free", MAKE("mi_new_n", 10, 703));
    CALL("mi_free", MAKE("mi_strdup", text));
    void *heap = CALL("mi_heap_new", 0);
    for (int i = 0; i < 100; i++) MAKE("mi_heap_calloc", heap, 10, 704);
    CALL("mi_free", MAKE("mi_heap_malloc", heap, 7003));
    CALL("mi_heap_destroy", heap);
    MAKE("mi_malloc", 7099);
}

static void with_jemalloc(void) {
    unsigned arena, first;
    size_t size = sizeof arena, parts[3], length = 3;
    char name[64];
    CHECK((int)(size_t)CALL("mallctl", "arenas.create", &arena, &size) == 0);
    size_t flags = (arena + 1) << 20 | 1 << 8; /* That arena, and no thread's cache. */
    for (int i = 0; i < 100; i++) MAKE("mallocx", 7001, flags);
    CALL("dallocx", MAKE("mallocx", 7002, flags), flags);
    MAKE("rallocx", MAKE("mallocx", 7003, flags), 7004, flags);
    MAKE("malloc", 7099);
    snprintf(name, sizeof name, "arena.%u.reset", arena);
    CHECK((int)(size_t)CALL("mallctl", name) == 0);

    CALL("mallctl", "thread.tcache.flush");
    CHECK((int)(size_t)CALL("mallctl", "thread.arena", &first, &size, &arena, size) == 0);
    for (int i = 0; i < 100; i++) MAKE("malloc", 7005);
    CALL("mallctl", "thread.tcache.flush");
    CHECK((int)(size_t)CALL("mallctl", "thread.arena", 0, 0, &first, size) == 0);
    CALL("mallctlnametomib", "arena.0.destroy", parts, &length);
    parts[1] = arena;
    int (*by_numbers)(size_t *, size_t, void *, void *, void *, size_t) = dlsym(RTLD_DEFAULT, "mallctlbymib");
    CHECK(by_numbers(parts, length, NULL, NULL, NULL, 0) == 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    if (strstr(argv[1], "tcmalloc")) with_tcmalloc();
    if (strstr(argv[1], "mimalloc")) with_mimalloc();
    if (strstr(argv[1], "jemalloc")) with_jemalloc();
    printf("%d", count);
    return 0;
}
