/* Holds 24 MiB of a 64 MiB mapping, and 8 MiB of the heap, for long enough to get a census. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

static char *map_table(void) {
    return mmap(NULL, 64 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static char *load_index(void) { return malloc(8 * MIB); }

int main(void) {
    memset(map_table(), 1, 24 * MIB);
    memset(load_index(), 1, 8 * MIB);
    usleep(700000);
    return 0;
}
