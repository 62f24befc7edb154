/* Loads, runs and unloads each library named, which puts them all at one address. */
#include "../check.h"
#include <dlfcn.h>

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_NOW);
        CHECK(library);
        void *(*run)(size_t) = (void *(*)(size_t))dlsym(library, "run");
        printf("%p\n", (void *)run);
        run(10000u * (size_t)i);
        CHECK(dlclose(library) == 0);
    }
    return 0;
}
