/* Uses the C API. It is also compiled as C++. */
#include "check.h"
#include <poolscope.h>

int main(void) {
    errno = EDOM;
    poolscope_pool arena = poolscope_pool_named("arena", POOLSCOPE_RECORDER_TOTALS);
    poolscope_pool device = poolscope_pool_named("gpu:1", POOLSCOPE_OWN_TOTALS);
    poolscope_label("model", "tiny");
    poolscope_span step = poolscope_step(7);
    {
#ifdef __cplusplus
        poolscope::Phase phase("load");
#else
        poolscope_span phase = poolscope_phase("load");
#endif
        poolscope_event segment = poolscope_event_of(POOLSCOPE_SEGMENT_RESERVED, 0x10000, 4096);
        poolscope_report(arena, &segment);
        poolscope_allocate(arena, (void *)0x10000, 1000);
        poolscope_allocate(arena, (void *)0x10400, 24);
        poolscope_free(arena, (void *)0x10000, 1000);
        poolscope_mark("loaded");

        poolscope_event event = poolscope_event_of(POOLSCOPE_ALLOCATE, 0x2000, 500);
        event.block_bytes = 512, event.allocated_bytes = 9512, event.reserved_bytes = 20000;
        poolscope_report(device, &event);
        poolscope_failed(device, 1 << 30);
        poolscope_error("NoRoom", "a gigabyte");
#ifndef __cplusplus
        poolscope_end(phase);
#endif
    }
    poolscope_end(step);
    CHECK(errno == EDOM);
    printf("%d\n", poolscope_is_recording());
    return 1;
}
