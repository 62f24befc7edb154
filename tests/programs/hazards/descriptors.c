/* Closes every descriptor, and reuses the numbers for files of its own. */
#include "../check.h"
#include <sys/stat.h>

int main(void) {
    CHECK(dup(0) == 3);
    closefrom(3);
    for (int number = 3; number < 40; number++) CHECK(open("own-file", O_RDWR | O_CREAT, 0600) == number);
    usleep(120000);
    touch(7001, 200000);
    struct stat found;
    CHECK(fstat(3, &found) == 0 && found.st_size == 0);
    return 0;
}
