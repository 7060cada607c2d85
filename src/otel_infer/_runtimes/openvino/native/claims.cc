// Hands a run's buffer from the thread that starts a request to the thread that runs it.
#include "clock.h"
#include "collector.h"

namespace {

constexpr size_t kClaims = 4096, kProbes = 16;
Claim claims[kClaims];
unsigned claims_in_use;

Claim &probe(Handle request, size_t step) { return claims[((request >> 1) * 3 + step) % kClaims]; }

}  // namespace

Claim *claim(Handle request, otel_infer_buffer buffer) {
    Claim *vacant = nullptr;
    for (size_t step = 0; step < kProbes; step++) {
        Claim &entry = probe(request, step);
        if (entry.request == request) {
            entry.holders++;
            entry.is_contested = true;
            return &entry;
        }
        if (vacant == nullptr && entry.holders == 0) vacant = &entry;
    }
    if (vacant == nullptr) return nullptr;
    uint64_t generation = (vacant->begun >> 8) + 1;
    vacant->begun = generation << 8;
    vacant->ended = -static_cast<int64_t>(generation);
    vacant->buffer = buffer;
    vacant->holders = 1;
    vacant->is_contested = false;
    vacant->request = request;
    claims_in_use++;
    report_nodes(true);  // at each claim, since its model may be the first with a body
    return vacant;
}

void release(Claim *claim) {
    if (--claim->holders != 0) return;
    claim->request = 0;
    if (--claims_in_use == 0) report_nodes(false);
}

Lease lease_claim(Handle request) {
    for (size_t step = 0; request != 0 && step < kProbes; step++) {
        Claim &entry = probe(request, step);
        for (uint64_t begun = entry.begun; entry.request == request && (begun & 255) < 2;) {
            otel_infer_buffer buffer = entry.buffer;
            // It fails if the claim has since gone to another run, whose buffer that may be.
            if (!entry.begun.compare_exchange_weak(begun, begun + 1)) continue;
            return begun & 255 ? Lease{} : Lease{&entry, static_cast<int64_t>(begun >> 8), buffer};
        }
    }
    return {};
}

void end_lease(Lease lease, bool failed) {
    if (lease.claim == nullptr) return;
    if (failed) lease.claim->failed = lease.generation;
    int64_t expected = -lease.generation;
    lease.claim->ended.compare_exchange_strong(expected, now_ns());
}
