/* For memory that a test uses until it ends. A leak checker finds it here, and so reports only the library's. */
#pragma once

#include <stddef.h>

enum { KEPT_MAX = 1 << 15 };
__attribute__((weak)) void *kept_pointers[KEPT_MAX];
__attribute__((weak)) unsigned kept_count;

static inline void *kept(void *memory)
{
    return kept_pointers[__atomic_fetch_add(&kept_count, 1, __ATOMIC_RELAXED) % KEPT_MAX] = memory;
}

/* Undoes `kept`, for what the library is about to free. */
static inline void *unkept(void *memory)
{
    for (unsigned at = 0; at < kept_count && at < KEPT_MAX; at++)
        if (kept_pointers[at] == memory)
            kept_pointers[at] = NULL;
    return memory;
}
