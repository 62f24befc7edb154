/* Forks inside a directory that it has made its root, as a server's privilege separation does. */
#include "../check.h"
#include <sys/stat.h>

int main(void) {
    CHECK(mkdir("jail", 0700) == 0);
    if (chroot("jail") != 0) return 77;
    pid_t child = fork();
    touch(7001, 1);
    if (child) await_success(child);
    return 0;
}
