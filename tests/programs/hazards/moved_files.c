/* moved_files PLUGIN: loads it by a relative path and leaves that directory, as a daemon does. */
#include "../check.h"
#include <dlfcn.h>

int main(int argc, char **argv) {
    CHECK(argc == 2);
    void *plugin = dlopen(argv[1], RTLD_NOW);
    CHECK(plugin && chdir("/") == 0);
    void *(*run)(size_t) = (void *(*)(size_t))dlsym(plugin, "run");
    CHECK(run && run(100000));
    return 0;
}
