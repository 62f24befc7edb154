/* No leak: one request is live at a time, and its size repeats every 900 requests.
 * The argument scales the sizes. */
#include <stdlib.h>

void *volatile sink;

int main(int count, char **arguments) {
    if (count != 2) return 2;
    void *table = sink = malloc(30 << 20);
    for (int request = 0; request < 6600; request++) {
        sink = malloc((1000 + request % 900) * atoi(arguments[1]));
        free(sink);
    }
    free(table);
    return 0;
}
