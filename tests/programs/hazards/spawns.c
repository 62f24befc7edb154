/* Starts itself by vfork, posix_spawn and two kinds of exec. */
#include "../check.h"
#include <spawn.h>

int main(int argc, char **argv) {
    char *leaf[] = {argv[0], "leaf", NULL}, *second[] = {argv[0], "second", NULL};
    touch(7001, 1);
    if (argc > 1 && strcmp(argv[1], "second") == 0) execl(argv[0], argv[0], "leaf", (char *)NULL);
    if (argc > 1) return 0;

    pid_t child = vfork();
    if (!child) execv(argv[0], leaf), _exit(1);
    await_success(child);
    child = vfork();
    if (!child) execv("/no/such/program", leaf), _exit(0);
    await_success(child);
    CHECK(posix_spawn(&child, argv[0], NULL, NULL, leaf, environ) == 0);
    await_success(child);
    CHECK(execv("/no/such/program", leaf) == -1 && errno == ENOENT);
    usleep(120000);
    touch(7001, 1);
    return execv(argv[0], second);
}
