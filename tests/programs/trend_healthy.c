/* Warms up, then holds a steady amount. */

#include "trend_work.h"

int main(void) {
    for (int round = 0; round < ROUNDS; round++) serve_round();
    return 0;
}
