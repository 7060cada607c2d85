// The table in which a step finds its run, with no lock.
#include <pthread.h>

#include "hook.h"

namespace {

constexpr size_t kBuckets = 64, kDepth = 512;

// By depth first, so that the claims of a quiet process lie together.
Claim claims[kDepth * kBuckets];
std::atomic<uint32_t> depth_in_use[kBuckets];
uint64_t last_serial;
// Never destroyed, since a step may be under way as the process exits.
std::shared_ptr<Graphs> *graph_owners[kDepth * kBuckets];

size_t bucket_of(const void *key) {
    return (reinterpret_cast<uintptr_t>(key) * UINT64_C(0x9E3779B97F4A7C15) >> 32) % kBuckets;
}

struct Stack {
    uintptr_t low = 0, high = 0;

    Stack() {
        pthread_attr_t attributes;
        if (pthread_getattr_np(pthread_self(), &attributes) != 0) return;
        void *start;
        size_t size;
        if (pthread_attr_getstack(&attributes, &start, &size) == 0)
            high = (low = reinterpret_cast<uintptr_t>(start)) + size;
        pthread_attr_destroy(&attributes);
    }
};

bool matches(const Claim &claim, const void *state, const bool *terminate, uintptr_t context) {
    if (claim.state != state || claim.terminate != terminate) return false;
    return terminate != nullptr || claim.thread == (uintptr_t)pthread_self() ||
           (claim.stack_low <= context && context < claim.stack_high);
}

// Returns the latest claim that matches. Null for `terminate` looks among the blocking calls.
Claim *use_latest(const void *state, const bool *terminate, uintptr_t context) {
    size_t bucket = bucket_of(terminate ? terminate : state);
    for (;;) {
        Claim *best = nullptr;
        uint64_t best_serial = 0;
        for (uint32_t depth = depth_in_use[bucket]; depth-- > 0;) {
            Claim &claim = claims[depth * kBuckets + bucket];
            uint64_t serial = claim.serial;
            if (serial > best_serial && matches(claim, state, terminate, context)) best = &claim, best_serial = serial;
        }
        if (best == nullptr) return nullptr;
        best->users++;
        if (best->serial == best_serial) return best;
        best->users--;  // It changed hands as we looked.
    }
}

}  // namespace

Claim *claim(const void *state, const bool *terminate, otel_infer_buffer buffer, std::shared_ptr<Graphs> graphs) {
    static thread_local const Stack stack;
    size_t bucket = bucket_of(terminate ? terminate : state);
    for (uint32_t depth = 0; depth < kDepth; depth++) {
        size_t index = depth * kBuckets + bucket;
        Claim &claim = claims[index];
        if (claim.serial != 0 || claim.users != 0) continue;
        if (!graph_owners[index]) graph_owners[index] = new std::shared_ptr<Graphs>;
        claim.buffer = buffer;
        claim.graphs = graphs.get();
        *graph_owners[index] = std::move(graphs);
        claim.terminate = terminate;
        claim.state = state;
        claim.thread = (uintptr_t)pthread_self();
        claim.stack_low = stack.low;
        claim.stack_high = stack.high;
        claim.serial = ++last_serial;
        if (depth >= depth_in_use[bucket]) depth_in_use[bucket] = depth + 1;
        return &claim;
    }
    return nullptr;
}

void release(Claim *claim) {
    size_t index = claim - claims, bucket = index % kBuckets;
    claim->serial = 0;
    // Another run that shares the RunOptions may be using it. The next claim then lets go of these.
    if (claim->users == 0) graph_owners[index]->reset();
    uint32_t depth = depth_in_use[bucket];
    while (depth > 0 && claims[(depth - 1) * kBuckets + bucket].serial == 0) depth--;
    depth_in_use[bucket] = depth;
}

Claim *use_claim(const void *state, const bool *terminate, const void *context) {
    Claim *blocking = use_latest(state, nullptr, reinterpret_cast<uintptr_t>(context));
    return blocking != nullptr ? blocking : use_latest(state, terminate, 0);
}
