/* Allocates before main, after it, in a thread's destructor and in an exit handler. */
#include "../check.h"

static void before_libraries(void) { touch(7001, 1); }
__attribute__((section(".preinit_array"), used)) static void (*preinit)(void) = before_libraries;
__attribute__((constructor)) static void before_main(void) { touch(7001, 1); }
__attribute__((destructor)) static void after_main(void) { touch(7001, 1); }
static void exiting(void) { touch(7001, 1); }
static pthread_key_t key;

/* Setting the key again makes libc call this for as many rounds as it allows: four. */
static void thread_ending(void *value) {
    touch(7001, 1);
    pthread_setspecific(key, value);
}

static void *work(void *value) { return pthread_setspecific(key, value), NULL; }

int main(void) {
    pthread_t thread;
    CHECK(atexit(exiting) == 0 && pthread_key_create(&key, thread_ending) == 0);
    CHECK(pthread_create(&thread, NULL, work, &key) == 0 && pthread_join(thread, NULL) == 0);
    return 0;
}
