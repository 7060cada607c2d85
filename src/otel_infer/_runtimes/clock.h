// The clock of Python's time.monotonic_ns(), on which every job is timed.
#pragma once
#include <time.h>

#include <cstdint>

inline int64_t now_ns() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * int64_t{1000000000} + time.tv_nsec;
}
