/* drop WHEN: a master whose worker runs as user 65534 and holds 60 MiB. The user changes in the
 * "worker", in the "master" before it forks, or for a "daemon" before the master leaves. */
#include "../check.h"
#include <dirent.h>
#include <grp.h>

static void drop(void) { CHECK(!setgroups(0, NULL) && !setgid(65534) && !setuid(65534)); }

int main(int argc, char **argv) {
    CHECK(argc == 2);
    if (strcmp(argv[1], "worker") != 0) drop();
    pid_t child = fork();
    if (child) {
        if (strcmp(argv[1], "daemon") != 0) await_success(child);
        return 0;
    }
    if (getuid() == 0) drop();
    if (strcmp(argv[1], "daemon") == 0) usleep(300000);
    for (int i = 0; i < 960; i++) CHECK(malloc(65536));

    /* Everything in the run is still closed to this user. */
    DIR *run = opendir("run");
    CHECK(run);
    for (struct dirent *entry; (entry = readdir(run));)
        CHECK(entry->d_name[0] == '.' || (faccessat(dirfd(run), entry->d_name, R_OK, 0) != 0));
    return 0;
}
