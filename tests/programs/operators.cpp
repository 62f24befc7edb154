// Uses every form of new and delete, and jemalloc's own functions if they are there: operators PLUGIN [fail]
// Of its blocks from 7001 to 7168 bytes, only the one of 7099 is never freed.
//
// With -DPLUGIN it is a library, with -DCOPIES it uses a variable of that library, and with -DOWN_NEW
// it replaces one pair of operators.
#include <dlfcn.h>
#include <sys/resource.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>

#ifdef PLUGIN
extern "C" void *make() { return operator new(7030); }
void (*deleter)(void *) = operator delete;
#else

extern "C" {
__attribute__((weak)) void *mallocx(size_t, int);
__attribute__((weak)) void *rallocx(void *, size_t, int);
__attribute__((weak)) size_t xallocx(void *, size_t, size_t, int);
__attribute__((weak)) void dallocx(void *, int);
__attribute__((weak)) void sdallocx(void *, size_t, int);
}

#ifdef COPIES
extern void (*deleter)(void *);
#else
static void (*volatile deleter)(void *) = operator delete;
#endif

static int own_calls, handler_calls;
#ifdef OWN_NEW
void *operator new(size_t size) { return own_calls++, malloc(size); }
void operator delete(void *block) noexcept { free(block); }
void operator delete(void *block, size_t) noexcept { free(block); }
#endif

static void *early = operator new(7020);
static void *(*volatile by_pointer)(size_t) = operator new;

static void *aligned(void *block) {
    if (!block || reinterpret_cast<uintptr_t>(block) % 256) abort();
    return block;
}

static void use_operators() {
    const std::align_val_t wide{256};
    const std::nothrow_t &quiet = std::nothrow;
    operator delete(operator new(7001));
    operator delete(operator new(7002), 7002);
    operator delete(operator new(7003, quiet), quiet);
    operator delete[](operator new[](7004));
    operator delete[](operator new[](7005), 7005);
    operator delete[](operator new[](7006, quiet), quiet);
    operator delete(aligned(operator new(7168, wide)), wide);
    operator delete(aligned(operator new(7168, wide)), 7168, wide);
    operator delete(aligned(operator new(7168, wide, quiet)), wide, quiet);
    operator delete[](aligned(operator new[](7168, wide)), wide);
    operator delete[](aligned(operator new[](7168, wide)), 7168, wide);
    operator delete[](aligned(operator new[](7168, wide, quiet)), wide, quiet);
    deleter(by_pointer(7007));
    if (deleter != static_cast<void (*)(void *)>(operator delete)) abort();
    for (int n = 0; n < 8; n++) aligned(operator new(100, wide));
    operator delete(early);
}

static void use_jemalloc() {
    const int ALIGN_256 = 8;
    dallocx(aligned(mallocx(7040, ALIGN_256)), ALIGN_256);
    sdallocx(malloc(7041), 7041, 0);
    void *block = rallocx(mallocx(7042, 0), 7043, 0);
    printf("left at %zu\n", xallocx(block, 7044, 0, 0));
    free(block);
    block = mallocx(1 << 20, 0);
    printf("shrunk to %zu\n", xallocx(block, 123456, 0, 0));
    free(block);
}

static void fail() {
    volatile size_t too_much = size_t{1} << 60;
    std::set_new_handler([] {
        if (++handler_calls == 2) std::set_new_handler(nullptr);
    });
    try {
        printf("%p\n", operator new[](too_much));
    } catch (const std::bad_alloc &) {
        printf("bad_alloc after %d calls of the handler\n", handler_calls);
    }
    printf("nothrow gives %p\n", operator new[](too_much, std::nothrow));
    too_much = -8;
    printf("aligned gives %p\n", operator new(too_much, std::align_val_t{64}, std::nothrow));
}

// The handler makes room, so the request that failed at first gets its block.
static void recover() {
    rlimit limit;
    getrlimit(RLIMIT_AS, &limit);
    static const rlimit usual = limit;
    std::set_new_handler([] { setrlimit(RLIMIT_AS, &usual); });
    limit.rlim_cur = 1 << 30;
    setrlimit(RLIMIT_AS, &limit);
    void *volatile block = operator new[](1234567890);
    operator delete[](block);
}

// Pages that were made writable must have been protected again.
static void print_writable_pages() {
    size_t bytes = 0, start, end;
    char line[1024], rights[5];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if ((strstr(line, "malloc") || strstr(line, "operators") || strstr(line, "stdc++")) &&
            sscanf(line, "%zx-%zx %4s", &start, &end, rights) == 3 && rights[1] == 'w' &&
            rights[3] == 'p')
            bytes += end - start;
    fclose(maps);
    printf("%zu bytes are writable\n", bytes);
}

static void *volatile leaked;
__attribute__((noinline)) static void leak() { leaked = operator new(7099); }

int main(int, char **argv) {
    use_operators();
    operator delete(reinterpret_cast<void *(*)()>(dlsym(dlopen(argv[1], RTLD_NOW), "make"))());
    if (mallocx) use_jemalloc();
    if (argv[2]) fail(), recover();
    leak();
    print_writable_pages();
    printf("%d calls of its own new\n", own_calls);
}
#endif
