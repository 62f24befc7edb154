/* Has one thread, as unshare requires. */
#include "../check.h"
#include <sched.h>

int main(void) {
    touch(7001, 1);
    /* This changes nothing, and fails with EINVAL if another thread shares the address space. */
    CHECK(unshare(CLONE_VM) == 0 || errno != EINVAL);
    return 0;
}
