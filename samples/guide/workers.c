/* Eight workers take turns at a large request. Each frees all of it but the small reply, and glibc
 * keeps the rest in that worker's own arena. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WORKERS = 8, ROWS = 800, ROW_BYTES = 40000 };

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t all_done;

static void *serve(void *unused) {
    void *rows[ROWS];
    pthread_mutex_lock(&turn);
    for (int row = 0; row < ROWS; row++) rows[row] = memset(malloc(ROW_BYTES), 1, ROW_BYTES);
    void *reply = memset(malloc(2000), 1, 2000);
    for (int row = 0; row < ROWS; row++) free(rows[row]);
    usleep(100000);
    pthread_mutex_unlock(&turn);
    pthread_barrier_wait(&all_done);
    free(reply);
    return unused;
}

int main(void) {
    pthread_t workers[WORKERS];
    pthread_barrier_init(&all_done, NULL, WORKERS);
    for (int n = 0; n < WORKERS; n++) pthread_create(&workers[n], NULL, serve, NULL);
    for (int n = 0; n < WORKERS; n++) pthread_join(workers[n], NULL);
    return 0;
}
