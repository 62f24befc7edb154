/* toucher MIB [refused|alone]: maps that much, writes to it, and exits.
 * refused: first limits its address space, and gives up when the mapping fails.
 * alone: does it on a second thread after the first has ended, and then rests for a second. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static size_t bytes;

static __attribute__((noinline)) void fill_table(void) {
    void *table = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (table == MAP_FAILED) exit(1);
    memset(table, 1, bytes);
}

static void *work_alone(void *unused) {
    usleep(200000);
    fill_table();
    sleep(1);
    return unused;
}

int main(int argc, char **argv) {
    bytes = (size_t)atoi(argv[1]) << 20;
    const char *way = argc > 2 ? argv[2] : "";
    pthread_t thread;
    if (!strcmp(way, "alone") && !pthread_create(&thread, NULL, work_alone, NULL)) pthread_exit(NULL);
    if (!strcmp(way, "refused") && setrlimit(RLIMIT_AS, &(struct rlimit){bytes, bytes})) return 2;
    fill_table();
    return 0;
}
