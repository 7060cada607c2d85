#pragma once
/* The buffer and the hooks are only for Linux, and need no Python. Elsewhere, include Python.h first. */
#include <stdint.h>
#include <time.h>

/* The clock of time.monotonic_ns(), on which the core and the hooks time every job. */
static inline int64_t now_ns(void)
{
#if defined(__linux__)
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
#elif PY_VERSION_HEX >= 0x030D0000
    PyTime_t now;
    (void)PyTime_MonotonicRaw(&now);
    return now;
#else
    return _PyTime_GetMonotonicClock();
#endif
}
