/* Allocates from 600,000 distinct stacks, which is more than the recorder remembers, and then keeps
 * one block from a new place. */
#include "../check.h"

#define STEP(name) \
    static __attribute__((noinline, noipa)) void name(unsigned path) { descend(path); __asm__ volatile(""); }
static void descend(unsigned path);
STEP(a) STEP(b) STEP(c) STEP(d) STEP(e) STEP(f) STEP(g) STEP(h)
STEP(i) STEP(j) STEP(k) STEP(l) STEP(m) STEP(n) STEP(o) STEP(p)

static void descend(unsigned path) {
    static void (*const steps[])(unsigned) = {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p};
    if (path == 0) touch(100, 1);
    else steps[path % 16](path / 16);
}

static __attribute__((noinline)) void keep_late(void) { CHECK(malloc(7001)); }

int main(void) {
    for (unsigned path = 0; path < 600000; path++) descend(path);
    keep_late();
    return 0;
}
