/* Holds 20 MiB. With "frees" it also frees 300 blocks whose allocation no hook sees, and otherwise
 * it allocates 6,000 whose free no hook sees. */
#include "../check.h"

void *__libc_malloc(size_t);
void __libc_free(void *);

int main(int argc, char **argv) {
    CHECK(argc == 2 && malloc(20 << 20));
    if (strcmp(argv[1], "frees") == 0)
        for (int i = 0; i < 300; i++) free(__libc_malloc(50000));
    else
        for (int i = 0; i < 6000; i++) __libc_free(malloc(20000));
    return 0;
}
