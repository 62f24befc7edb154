/* Holds a steady amount in a heap that grows to about twice that.
 *
 * Each round needs a little more room in one piece than the last, and leaves a small block just
 * behind it. That pin keeps the freed piece from joining its neighbour, and no later piece fits it.
 * For each new pin an old one, made at the start, is freed, so live bytes do not grow. */

#include "trend_work.h"

enum { PIN_BYTES = 2048, SCRATCH_BYTES = 64 * 1024, MORE_BYTES = 16 };

int main(void) {
    static void *pins[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) pins[round] = used(PIN_BYTES);
    for (int round = 0; round < ROUNDS; round++) {
        /* Shrinking a large block in place makes a pin where a small request would not go. */
        size_t scratch_bytes = SCRATCH_BYTES + round * MORE_BYTES;
        void *scratch = used(scratch_bytes);
        void *pin = realloc(used(scratch_bytes), PIN_BYTES);
        free(scratch);
        free(pins[round]);
        pins[round] = pin;
        serve_round();
    }
    return 0;
}
