/* A service with four workers that runs until it is killed. It says "ready", and then "linked" or
 * "unlinked" whenever its calls of malloc start or stop leading to the recorder.
 *
 *   leak          each request leaves a block behind
 *   kept-free     each request frees its block through an address of `free` that was taken at the start
 *   plugin PATH   once it is linked, it opens that library, which leaks
 *   older         it holds blocks of all sizes, says what they come to, and frees them once it is linked
 *   cache         each worker keeps 100 blocks of 60,000 bytes, and replaces one with each request
 *   filter CALL   as leak, under a seccomp filter that kills it for the system call of that number
 *   exit, exec    once it is linked, it exits with 7, or goes on as `sleep`
 */
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { WORKERS = 4, OLDER = 20000 };

static const char *mode;
static void (*volatile kept_free)(void *);
static void *(*_Atomic plugin_block)(size_t);
static void *volatile sink, *older[WORKERS + 1][OLDER];
static atomic_int filled;

static int is(const char *name) { return strcmp(mode, name) == 0; }

__attribute__((noipa)) static void remember_session(void) {
    sink = memset(malloc(3000), 1, 3000);
}

__attribute__((noipa)) static void answer_request(void) {
    kept_free(sink = memset(malloc(40000), 1, 1000));
}

__attribute__((noipa)) static void replace_entry(void *volatile *entry) {
    free(*entry);
    *entry = memset(malloc(60000), 1, 60000);
}

static void fill(void *volatile *blocks) {
    for (int i = 0; i < OLDER; i++) blocks[i] = malloc(i % 5000 == 1 ? 1 << 20 : 200 + i % 700);
    for (int i = 0; i < OLDER; i += 3) free(blocks[i]), blocks[i] = NULL;
    filled++;
}

static void *work(void *blocks) {
    if (is("older")) fill(blocks);
    void *volatile *entries = blocks;
    for (int i = 0; is("cache") && i < 100; i++) replace_entry(&entries[i]);
    if (is("cache")) filled++;
    for (unsigned request = 0;; request++, usleep(5000)) {
        if (is("cache")) replace_entry(&entries[request % 100]);
        void *volatile scratch = malloc(20000);
        free(scratch);
        if (is("leak") || is("filter")) remember_session();
        if (is("kept-free")) answer_request();
        if (plugin_block) sink = plugin_block(3000);
    }
    return NULL;
}

__attribute__((noipa)) static void *current_malloc(void) { return (void *)malloc; }

static void forbid(unsigned call) {
    struct {
        unsigned short code;
        unsigned char if_true, if_false;
        unsigned constant;
    } steps[] = {{0x20, 0, 0, 0}, {0x15, 0, 1, call}, {0x06, 0, 0, 0x80000000}, {0x06, 0, 0, 0x7fff0000}};
    struct {
        unsigned short count;
        void *steps;
    } program = {4, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &program)) abort();
}

int main(int count, char **words) {
    mode = count > 1 ? words[1] : "leak";
    kept_free = free;
    setvbuf(stdout, NULL, _IOLBF, 0);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    if (is("filter")) forbid(atoi(words[2]));
    pthread_t thread;
    for (int i = 0; i < WORKERS; i++) pthread_create(&thread, NULL, work, (void *)older[i]);
    while (is("cache") && filled < WORKERS) usleep(1000);
#ifdef __GLIBC__
    if (is("older")) {
        fill(older[WORKERS]);
        while (filled <= WORKERS) usleep(1000);
        struct mallinfo2 heap = mallinfo2();
        printf("%zu\n", heap.uordblks + heap.hblkhd);
    }
#endif
    void *real = current_malloc();
    puts("ready");
    for (int was_linked = 0;; usleep(5000)) {
        int is_linked = current_malloc() != real;
        if (is_linked == was_linked) continue;
        was_linked = is_linked;
        /* Recording starts just after the linking. */
        if (is_linked && !is("leak")) usleep(300000);
        if (is_linked && is("exit")) exit(7);
        if (is_linked && is("exec")) execlp("sleep", "sleep", "600", NULL);
#ifndef STATIC
        if (is_linked && is("plugin")) plugin_block = dlsym(dlopen(words[2], RTLD_LAZY), "plugin_block");
#endif
        for (int i = 0; is_linked && is("older") && i < OLDER; i++) free(older[0][i]), older[0][i] = NULL;
        puts(is_linked ? "linked" : "unlinked");
    }
}
