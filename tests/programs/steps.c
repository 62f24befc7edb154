/* Takes argv[1] steps, each with a phase. The first ten and the last each have a failed allocation,
 * and the first the highest peak. */
#include <poolscope.h>
#include <stdint.h>
#include <stdlib.h>

int main(int count, char **arguments) {
    (void)count;
    uint64_t dice = 1;
    for (long step = 0; step < atol(arguments[1]); step++) {
        poolscope_span numbered = poolscope_step(step), work = poolscope_phase("work");
        for (int i = 0; i < 20; i++) {
            dice = dice * 6364136223846793005 + 1442695040888963407;
            free(malloc(step == 0 ? 8 << 20 : 1 + (dice >> 48)));
        }
        if (step < 10 || step + 1 == atol(arguments[1])) free(malloc(SIZE_MAX / 4));
        poolscope_end(work);
        poolscope_end(numbered);
    }
    return 0;
}
