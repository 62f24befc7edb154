/* Allocates where libc holds a lock: in the loader, in pthread_getattr_np, and under a pending cancel. */
#include "../check.h"
#include <dlfcn.h>
#include <link.h>

static int visit(struct dl_phdr_info *info, size_t size, void *unused) {
    touch(64, 1);
    return !info && !size && unused;
}

static void *load(void *unused) {
    for (int i = 0; i < 100; i++) CHECK(dlclose(dlopen("libm.so.6", RTLD_NOW)) == 0);
    return unused;
}

static void *work(void *unused) {
    pthread_attr_t attributes;
    CHECK(pthread_getattr_np(pthread_self(), &attributes) == 0);
    for (int i = 0; i < 1000; i++) dl_iterate_phdr(visit, NULL);
    pthread_cancel(pthread_self());
    touch(7001, 200000);
    pthread_testcancel();
    return unused;
}

int main(void) {
    pthread_t loader, worker;
    void *result;
    CHECK(pthread_create(&loader, NULL, load, NULL) == 0 && pthread_create(&worker, NULL, work, NULL) == 0);
    CHECK(pthread_join(loader, NULL) == 0 && pthread_join(worker, &result) == 0 && result == PTHREAD_CANCELED);
    return 0;
}
