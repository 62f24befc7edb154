/* Takes timer signals at any point of a hook, and finds its own signal state and no stray child. */
#include "../check.h"
#include <sys/time.h>

static volatile long ticks;
static void tick(int number) { ticks += number > 0; }

int main(void) {
    sigset_t mask;
    struct sigaction action;
    CHECK(sigprocmask(SIG_SETMASK, NULL, &mask) == 0);
    for (int number = 1; number < 32; number++) {
        CHECK(!sigismember(&mask, number));
        CHECK(sigaction(number, NULL, &action) == 0 && (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN));
    }
    CHECK(sigaction(SIGPIPE, NULL, &action) == 0 && action.sa_handler == SIG_DFL);
    CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);

    action.sa_handler = tick, action.sa_flags = 0;
    struct itimerval often = {{0, 100}, {0, 100}};
    CHECK(sigaction(SIGALRM, &action, NULL) == 0 && setitimer(ITIMER_REAL, &often, NULL) == 0);
    touch(7001, 300000);
    CHECK(ticks > 0);
    return 0;
}
