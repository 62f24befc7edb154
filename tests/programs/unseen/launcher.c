/* launcher WAY PROGRAM ARGUMENT: clears its environment but for KEPT=1, and starts the program in
 * that way. The listed forms get more arguments than fit in registers. */
#include "../check.h"
#include <fcntl.h>
#include <spawn.h>
#include <sys/syscall.h>

#define IS(name) (strcmp(argv[1], name) == 0)
#define LIST path, argv[3], "0", "b", "c", "d", "e", "f", (char *)NULL

int main(int argc, char **argv) {
    CHECK(argc >= 4);
    char *path = argv[2], **words = argv + 2, *kept[] = {"KEPT=1", NULL}, line[4096];
    snprintf(line, sizeof line, "%s %s", path, argv[3]);
    CHECK(clearenv() == 0);
    if (IS("null")) execv(path, words);
    CHECK(putenv(kept[0]) == 0);
    CHECK(execl("/no/such/program", LIST) == -1 && errno == ENOENT);
    if (IS("crowded")) {
        for (int i = 0; i < 3000; i++) snprintf(line, sizeof line, "V%d", i), setenv(line, "", 1);
        execv(path, words);
    }
    if (IS("execve")) execve(path, words, kept);
    if (IS("execv")) execv(path, words);
    if (IS("execvp")) execvp(path, words);
    if (IS("execvpe")) execvpe(path, words, kept);
    if (IS("execl")) execl(path, LIST);
    if (IS("execlp")) execlp(path, LIST);
    if (IS("execle")) execle(path, LIST, kept);
    if (IS("fexecve")) fexecve(open(path, O_RDONLY), words, kept);
    if (IS("execveat")) execveat(AT_FDCWD, path, words, kept, 0);
    if (IS("system")) return system(line) != 0;
    if (IS("popen")) return pclose(popen(line, "w")) != 0;

    pid_t child = 0;
    if (IS("posix_spawn")) CHECK(posix_spawn(&child, path, NULL, NULL, words, kept) == 0);
    if (IS("posix_spawnp")) CHECK(posix_spawnp(&child, path, NULL, NULL, words, kept) == 0);
    if (IS("vfork") && !(child = vfork())) execve(path, words, kept), _exit(1);
    /* As Go does, with no function of libc between it and the kernel. */
    if (IS("raw") && !(child = fork())) syscall(SYS_execve, path, words, kept), _exit(1);
    CHECK(child > 0);
    await_success(child);
    return 0;
}
