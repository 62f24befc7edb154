"""A job that keeps every record that it parses, until it is killed.

It plays the kernel's part too, and sends itself SIGKILL at 300 MiB.
"""

import os
import resource
import signal
import time

LIMIT_KIB = 300 << 10


def parse(page: int) -> list[dict[str, object]]:
    return [{"id": row, "name": f"user-{page}-{row}"} for row in range(4000)]


def main() -> None:
    pages: list[object] = []
    while resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < LIMIT_KIB:
        pages.append(parse(len(pages)))
        time.sleep(0.005)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
