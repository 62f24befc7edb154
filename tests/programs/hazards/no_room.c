/* Uses up its address space and its heap to the last byte, and goes on. */
#include "../check.h"
#include <sys/resource.h>

/* Each depth is a stack that the recorder has not seen before. */
static __attribute__((noinline)) void fail_at(int depth) {
    if (depth > 0) fail_at(depth - 1);
    CHECK(!malloc(7002) && errno == ENOMEM);
}

/* The stack cannot grow later. */
static __attribute__((noinline)) void grow_stack(void) {
    char deep[256 << 10];
    memset(deep, 0, sizeof deep);
    __asm__ volatile("" : : "r"(deep) : "memory");
}

int main(void) {
    grow_stack();
    touch(7001, 1);
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){64 << 20, 64 << 20}) == 0);
    for (size_t size = 1 << 20; size >= 4096; size /= 2)
        while (mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) {}
    for (size_t size = 2048; size > 0; size -= 16)
        while (malloc(size)) {}
    fail_at(100);
    return 0;
}
