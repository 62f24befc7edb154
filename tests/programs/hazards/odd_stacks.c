/* Allocates on a coroutine's stack, on the smallest thread stack, and below unwind tables that lie. */
#include "../check.h"
#include <limits.h>
#include <ucontext.h>

void allocate(void) { touch(7001, 1); }

#ifdef __x86_64__
/* Its tables put the caller's frame a mebibyte up, far beyond the coroutine's stack. */
void lying(void);
__asm__(".pushsection .text\nlying: .cfi_startproc\nsub $8, %rsp\n.cfi_def_cfa_offset 1048576\n"
        "call allocate\nadd $8, %rsp\nret\n.cfi_endproc\n.popsection");
#else
#define lying allocate
#endif

static void *work(void *unused) { return allocate(), unused; }

int main(void) {
    char *memory = mmap(NULL, 4 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED && mprotect(memory, 64 << 10, PROT_READ | PROT_WRITE) == 0);
    static ucontext_t outside, inside;
    for (volatile int round = 0; round < 2; round++) {
        CHECK(getcontext(&inside) == 0);
        inside.uc_stack.ss_sp = memory, inside.uc_stack.ss_size = 64 << 10, inside.uc_link = &outside;
        makecontext(&inside, round ? lying : allocate, 0);
        CHECK(swapcontext(&outside, &inside) == 0);
    }
    pthread_t thread;
    pthread_attr_t small;
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, (size_t)PTHREAD_STACK_MIN) == 0);
    CHECK(pthread_create(&thread, &small, work, NULL) == 0);
    return pthread_join(thread, NULL);
}
