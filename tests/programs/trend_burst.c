/* Loads a large input, keeps a little from all over it, and then serves with the heap that is left. */

#include "trend_work.h"

enum { PARTS = 1000 };

int main(void) {
    static void *parts[PARTS];
    for (int part = 0; part < PARTS; part++) parts[part] = used(part % 2 ? 64 : 64 * 1024);
    for (int part = 0; part < PARTS; part += 2) free(parts[part]);
    for (int round = 0; round < ROUNDS; round++) serve_round();
    return 0;
}
