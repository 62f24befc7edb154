/* The host allocates each message, and a plug-in opened with RTLD_DEEPBIND frees it. The plug-in
 * keeps one block of 7,001 bytes, and goes on using its own `owner` rather than the host's. */
#include "../check.h"
#include <dlfcn.h>

#ifdef PLUGIN
const char *owner(void) { return "plug-in"; }
void release(void *message) { free(message); }
void *keep(void) { return strcmp(owner(), "plug-in") == 0 ? malloc(7001) : NULL; }
#else
const char *owner(void) { return "host"; }

int main(int argc, char **argv) {
    void *plugin = dlopen(argv[argc - 1], RTLD_NOW | RTLD_DEEPBIND);
    void (*release)(void *) = dlsym(plugin, "release");
    void *(*keep)(void) = dlsym(plugin, "keep");
    CHECK(keep());
    for (int i = 0; i < 6000; i++) release(malloc(20000 + i % 7 * 1000));
    return 0;
}
#endif
