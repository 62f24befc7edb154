/* Prints how much of a coroutine's stack an allocation uses, when nothing has been seen before:
 * in a forked child, and then in its parent. */
#include "../check.h"
#include <ucontext.h>

static void allocate(void) { touch(7001, 2); }

int main(void) {
    static char stack[64 << 10];
    static ucontext_t outside, inside;
    /* Binding these on first use would take more than they do. */
    free(malloc(1));
    pid_t child = fork();
    if (child) await_success(child);
    memset(stack, 0x5a, sizeof stack);
    CHECK(getcontext(&inside) == 0);
    inside.uc_stack.ss_sp = stack, inside.uc_stack.ss_size = sizeof stack, inside.uc_link = &outside;
    makecontext(&inside, allocate, 0);
    CHECK(swapcontext(&outside, &inside) == 0);
    size_t untouched = 0;
    while (stack[untouched] == 0x5a) untouched++;
    printf("%zu\n", sizeof stack - untouched);
    return 0;
}
