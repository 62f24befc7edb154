/* Call sites behind a wrapper whose name gives nothing away, and the ways in which blocks are short-lived. */
#include <stdlib.h>

#define FUNCTION static __attribute__((noipa))

enum { ROUNDS = 1000 };
void *volatile sink, *volatile current;

FUNCTION void *fetch(size_t bytes) {
    void *block = malloc(bytes);
    if (!block) abort();
    return block;
}

FUNCTION void *new_node(void) { return sink = malloc(900); }

FUNCTION void add_row(void) { sink = fetch(4000); }
FUNCTION void add_name(void) { sink = fetch(2000); }
FUNCTION void add_leaf(void) { sink = new_node(); }
FUNCTION void add_branch(void) { sink = new_node(); }

FUNCTION void format_line(void) {
    for (int part = 0; part < 5; part++) free(sink = fetch(40));
}

FUNCTION void replace_config(void) {
    void *old = current;
    current = malloc(64);
    free(old);
}

FUNCTION void grow_text(void) { free(sink = realloc(malloc(10), 3000)); }

int main(int count, char **arguments) {
    int names = count > 1 ? atoi(arguments[1]) : 1;
    for (int round = 0; round < ROUNDS; round++) {
        add_row();
        for (int name = 0; name < names; name++) add_name();
        add_leaf();
        add_branch();
        format_line();
        replace_config();
        grow_text();
    }
    return 0;
}
