/* A library that is opened after `attach` has come. */
#include <stdlib.h>
#include <string.h>

void *plugin_block(size_t bytes) {
    char *block = malloc(bytes);
    memset(block, 1, bytes);
    return block;
}
