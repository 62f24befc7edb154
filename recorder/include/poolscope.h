/* poolscope's C API: pools, marks and phases, for C99 and C++11.
 *
 * There is nothing to link (before glibc 2.34, add -ldl). Under `poolscope record`, or with the
 * variables of `poolscope env`, these calls write to the process's trace. Otherwise they do
 * nothing. All may be called from any thread, and none changes errno.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef POOLSCOPE_H
#define POOLSCOPE_H

#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The value of a field that is not known. */
#define POOLSCOPE_UNKNOWN UINT64_MAX

enum poolscope_kind {
    POOLSCOPE_ALLOCATE = 0,
    POOLSCOPE_FREE = 1,
    POOLSCOPE_FAILED = 2,
    POOLSCOPE_FREE_COMPLETED = 3,
    POOLSCOPE_SEGMENT_RESERVED = 4,
    POOLSCOPE_SEGMENT_RELEASED = 5
};

/* A flag for a free whose block stays in use until its POOLSCOPE_FREE_COMPLETED. */
#define POOLSCOPE_PENDING 2u

/* Who keeps a pool's totals: the recorder, from the events, or the pool, in each event. */
enum poolscope_totals { POOLSCOPE_RECORDER_TOTALS = 0, POOLSCOPE_OWN_TOTALS = 1 };

typedef uint32_t poolscope_pool;
typedef uint64_t poolscope_span;

/* Start from poolscope_event_of(), which marks the optional fields as unknown. */
typedef struct poolscope_event {
    uint32_t kind;
    uint32_t flags;
    uint64_t address;     /* 0 if there is none */
    uint64_t size_bytes;  /* what was asked for */
    uint64_t block_bytes; /* what was handed out, or is given back */
    uint64_t stream;
    uint64_t allocated_bytes; /* the pool's own totals after the event */
    uint64_t reserved_bytes;
    uint64_t device_free_bytes; /* at a failure */
} poolscope_event;

typedef struct poolscope_text {
    const char *start;
    size_t length;
} poolscope_text;

/* What the symbol `poolscope_v1` points at. Later versions only add to its end. */
struct poolscope_api {
    size_t size;
    int (*is_recording)(void);
    poolscope_pool (*pool)(poolscope_text name, uint32_t totals);
    void (*event)(poolscope_pool pool, const poolscope_event *event);
    uint64_t (*note)(uint32_t kind, poolscope_text first, poolscope_text second, uint64_t number);
};

/* The recorder in this process, or NULL. The first call uses dlsym, which may allocate. */
static inline const struct poolscope_api *poolscope_find(void) {
    static const struct poolscope_api *found;
    static int searched;
    if (!__atomic_load_n(&searched, __ATOMIC_ACQUIRE)) {
        int saved_errno = errno;
        void *symbol = dlsym((void *)0, "poolscope_v1");
        if (!symbol) dlerror();
        __atomic_store_n(&found, (const struct poolscope_api *)symbol, __ATOMIC_RELAXED);
        __atomic_store_n(&searched, 1, __ATOMIC_RELEASE);
        errno = saved_errno;
    }
    return __atomic_load_n(&found, __ATOMIC_RELAXED);
}

static inline int poolscope_is_recording(void) {
    const struct poolscope_api *api = poolscope_find();
    return api && api->is_recording();
}

static inline poolscope_text poolscope_text_of(const char *string) {
    poolscope_text text = {string, string ? strlen(string) : 0};
    return text;
}

/* The pool of this name, made at the first call. */
static inline poolscope_pool poolscope_pool_named(const char *name, enum poolscope_totals totals) {
    const struct poolscope_api *api = poolscope_find();
    return api ? api->pool(poolscope_text_of(name), (uint32_t)totals) : UINT32_MAX;
}

static inline poolscope_event poolscope_event_of(enum poolscope_kind kind, uint64_t address,
                                                 uint64_t bytes) {
    poolscope_event event = {(uint32_t)kind,    0, address, bytes, bytes, POOLSCOPE_UNKNOWN,
                             POOLSCOPE_UNKNOWN, POOLSCOPE_UNKNOWN, POOLSCOPE_UNKNOWN};
    return event;
}

/* Report an allocation after making it, and a free before the block can be reused. A pool with
 * its own totals reports under its own lock. */
static inline void poolscope_report(poolscope_pool pool, const poolscope_event *event) {
    const struct poolscope_api *api = poolscope_find();
    if (api) api->event(pool, event);
}

static inline void poolscope_allocate(poolscope_pool pool, const void *address, uint64_t bytes) {
    poolscope_event event = poolscope_event_of(POOLSCOPE_ALLOCATE, (uintptr_t)address, bytes);
    poolscope_report(pool, &event);
}

static inline void poolscope_free(poolscope_pool pool, const void *address, uint64_t bytes) {
    poolscope_event event = poolscope_event_of(POOLSCOPE_FREE, (uintptr_t)address, bytes);
    poolscope_report(pool, &event);
}

static inline void poolscope_failed(poolscope_pool pool, uint64_t bytes) {
    poolscope_event event = poolscope_event_of(POOLSCOPE_FAILED, 0, bytes);
    poolscope_report(pool, &event);
}

static inline uint64_t poolscope_note(uint32_t kind, const char *first, const char *second,
                                      uint64_t number) {
    const struct poolscope_api *api = poolscope_find();
    return api ? api->note(kind, poolscope_text_of(first), poolscope_text_of(second), number) : 0;
}

/* Names this instant. */
static inline void poolscope_mark(const char *name) { poolscope_note(0, name, NULL, 0); }

/* Each of these three opens a span, which poolscope_end() closes. Spans nest. */
static inline poolscope_span poolscope_phase(const char *name) {
    return poolscope_note(1, name, NULL, 0);
}

static inline poolscope_span poolscope_thread_phase(const char *name) {
    return poolscope_note(2, name, NULL, 0);
}

static inline poolscope_span poolscope_step(uint64_t number) {
    return poolscope_note(3, NULL, NULL, number);
}

static inline void poolscope_end(poolscope_span span) { poolscope_note(4, NULL, NULL, span); }

static inline void poolscope_label(const char *key, const char *value) {
    poolscope_note(5, key, value, 0);
}

/* Says why the program is failing. The phase that is open becomes the failed phase. */
static inline void poolscope_error(const char *type, const char *message) {
    poolscope_note(6, type, message, 0);
}

#ifdef __cplusplus
}

namespace poolscope {

/* A phase that lasts as long as this object. */
class Phase {
  public:
    explicit Phase(const char *name) : span_(poolscope_phase(name)) {}
    ~Phase() { poolscope_end(span_); }
    Phase(const Phase &) = delete;
    Phase &operator=(const Phase &) = delete;

  private:
    poolscope_span span_;
};

} // namespace poolscope
#endif

#endif
