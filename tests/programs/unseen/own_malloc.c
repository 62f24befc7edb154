/* Takes 200 MiB from a malloc of its own. With FORWARDS, that only passes the calls on. */
#include "../check.h"
#include <dlfcn.h>

#ifdef FORWARDS
void *malloc(size_t size) { return ((void *(*)(size_t))dlsym(RTLD_NEXT, "malloc"))(size); }
#else
static char heap[256 << 20];
static size_t used;

void *malloc(size_t size) { return heap + (used += (size + 15) & ~15ul) - ((size + 15) & ~15ul); }
void free(void *block) { (void)block; }
void *calloc(size_t count, size_t size) { return malloc(count * size); }
void *realloc(void *old, size_t size) { return old ? memmove(malloc(size), old, size) : malloc(size); }
#endif

int main(void) {
    for (int i = 0; i < 200; i++) CHECK(malloc(1 << 20));
    return 0;
}
