/* An independent count of the malloc family, preloaded in front of the recorder.
 *
 * It keeps its figures in the file $COUNTER_FILE, so they are right at the process's last instant.
 * With $COUNTER_SERIAL it takes one call at a time, which makes the peak well defined. */
#include "check.h"
#include <dlfcn.h>

enum { ALLOCATIONS, FREES, REQUESTED, ALLOCATED, PEAK, FIGURES };

static uint64_t *figures;
static int is_serial;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread __attribute__((tls_model("initial-exec"))) int depth;
static struct dl_find_object recorder;

#define NEXT(name) ({ static __typeof__(name) *next; next ? next : (next = dlsym(RTLD_NEXT, #name)); })
#define ADD(figure, amount) __atomic_add_fetch(&figures[figure], amount, __ATOMIC_RELAXED)

/* True if the call is the program's, and not the recorder's own. */
static int enter(void *caller) {
    if (depth++ > 0) return 0;
    if (!figures) {
        figures = map_words(getenv("COUNTER_FILE"), FIGURES);
        is_serial = getenv("COUNTER_SERIAL") != NULL;
        CHECK(_dl_find_object(dlsym(RTLD_NEXT, "poolscope_v1"), &recorder) == 0);
    }
    if (caller >= recorder.dlfo_map_start && caller < recorder.dlfo_map_end) return 0;
    if (is_serial) pthread_mutex_lock(&lock);
    return 1;
}

static void *leave(int counts, size_t freed, void *block, size_t size) {
    if (counts && freed) ADD(FREES, 1), ADD(ALLOCATED, -freed);
    if (counts && block) {
        ADD(ALLOCATIONS, 1), ADD(REQUESTED, size);
        uint64_t allocated = ADD(ALLOCATED, malloc_usable_size(block));
        if (is_serial && allocated > figures[PEAK]) figures[PEAK] = allocated;
    }
    if (counts && is_serial) pthread_mutex_unlock(&lock);
    depth--;
    return block;
}

#define ENTER int counts = enter(__builtin_return_address(0))
#define COUNTED(name, size, ...) ENTER; return leave(counts, 0, NEXT(name)(__VA_ARGS__), size)

void *malloc(size_t size) { COUNTED(malloc, size, size); }
void *calloc(size_t count, size_t size) { COUNTED(calloc, count * size, count, size); }
void *memalign(size_t to, size_t size) { COUNTED(memalign, size, to, size); }
void *aligned_alloc(size_t to, size_t size) { COUNTED(aligned_alloc, size, to, size); }
void *valloc(size_t size) { COUNTED(valloc, size, size); }
void *pvalloc(size_t size) { COUNTED(pvalloc, size, size); }

int posix_memalign(void **out, size_t to, size_t size) {
    ENTER;
    int code = NEXT(posix_memalign)(out, to, size);
    leave(counts, 0, code ? NULL : *out, size);
    return code;
}

void free(void *block) {
    ENTER;
    size_t freed = malloc_usable_size(block);
    NEXT(free)(block);
    leave(counts, freed, NULL, 0);
}

void *realloc(void *old, size_t size) {
    ENTER;
    size_t freed = malloc_usable_size(old);
    void *block = NEXT(realloc)(old, size);
    return leave(counts, block || size == 0 ? freed : 0, block, size);
}

void *reallocarray(void *old, size_t count, size_t size) {
    ENTER;
    size_t freed = malloc_usable_size(old);
    void *block = NEXT(reallocarray)(old, count, size);
    return leave(counts, block ? freed : 0, block, count * size);
}
