// Hands a run's buffer from the thread that starts a request to the thread that runs it.
#include <time.h>

#include "collector.h"

namespace {

constexpr size_t kClaims = 4096, kProbes = 16;
Claim claims[kClaims];
unsigned held;

Claim &probe(Handle request, size_t step) { return claims[((request >> 1) * 3 + step) % kClaims]; }

}  // namespace

Claim *claim(Handle request, otel_infer_buffer buffer) {
    Claim *free = nullptr;
    for (size_t step = 0; step < kProbes; step++) {
        Claim &one = probe(request, step);
        if (one.request == request) {
            one.holders++;
            one.is_contested = true;
            return &one;
        }
        if (free == nullptr && one.holders == 0) free = &one;
    }
    if (free == nullptr) return nullptr;
    uint64_t generation = (free->begun >> 8) + 1;
    free->begun = generation << 8;
    free->ended = -static_cast<int64_t>(generation);
    free->buffer = buffer;
    free->holders = 1;
    free->is_contested = false;
    free->request = request;
    if (held++ == 0) report_nodes(true);
    return free;
}

void release(Claim *claim) {
    if (--claim->holders != 0) return;
    claim->request = 0;
    if (--held == 0) report_nodes(false);
}

Taken take(Handle request) {
    for (size_t step = 0; request != 0 && step < kProbes; step++) {
        Claim &one = probe(request, step);
        for (uint64_t begun = one.begun; one.request == request && (begun & 255) < 2;) {
            otel_infer_buffer buffer = one.buffer;
            // It fails if the claim has since gone to another run, whose buffer that may be.
            if (!one.begun.compare_exchange_weak(begun, begun + 1)) continue;
            return begun & 255 ? Taken{} : Taken{&one, static_cast<int64_t>(begun >> 8), buffer};
        }
    }
    return {};
}

void finish(Taken taken) {
    if (taken.claim == nullptr) return;
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t expected = -taken.generation;
    taken.claim->ended.compare_exchange_strong(expected, now.tv_sec * 1000000000LL + now.tv_nsec);
}
