/* Sets itself a limit of 256 MiB, `v` or `d` as for ulimit, and runs into it. argv[2] says what takes
 * most of it: `live` blocks, `idle` heap, or a `mapping`. */
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum { MIB = 1 << 20, PIECE = 32 << 10, PIECES = 200 * MIB / PIECE };

int main(int count, char **arguments) {
    static void *pieces[PIECES];
    struct rlimit limit = {256 * MIB, 256 * MIB};
    if (count != 3 || setrlimit(*arguments[1] == 'v' ? RLIMIT_AS : RLIMIT_DATA, &limit)) return 2;
    if (*arguments[2] == 'm') mmap(NULL, 200 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*arguments[2] == 'i') {
        for (int i = 0; i < PIECES; i++) pieces[i] = malloc(PIECE);
        for (int i = 0; i < PIECES; i++)
            if (i % 20) free(pieces[i]);
    }
    for (size_t size = *arguments[2] == 'i' ? MIB : 4000, taken = 0; taken < 512 * MIB; taken += size)
        if (!malloc(size)) return 1;
    return 0;
}
