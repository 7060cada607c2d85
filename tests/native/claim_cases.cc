// Steps look for their runs while runs come and go, with no Python in the process.
#include <cassert>
#include <mutex>
#include <thread>

#include "hook.h"

namespace {

std::mutex gil;
bool shared_terminate, another_session;
std::atomic<bool> stop;
struct {
    const void *begin, *end, *room;
} no_kernels;

Claim *claim_under_gil(bool blocking, otel_infer_buffer buffer) {
    std::lock_guard held(gil);
    return claim(&no_kernels, blocking ? nullptr : &shared_terminate, buffer, std::make_shared<Graphs>());
}

void release_under_gil(Claim *made) {
    std::lock_guard held(gil);
    release(made);
}

otel_infer_buffer step(const void *context) {
    Claim *found = use_claim(&no_kernels, &shared_terminate, context);
    if (found == nullptr) return 0;
    assert(found->graphs->find(&no_kernels, {})->state == &no_kernels);
    otel_infer_buffer buffer = found->buffer;
    found->users--;
    return buffer;
}

void call_blocking(otel_infer_buffer own) {
    for (int round = 0; round < 300; round++) {
        Claim *made = claim_under_gil(true, own);
        int context;
        std::thread worker([&] { assert(step(&context) == own); });
        assert(step(nullptr) == own);
        assert(use_claim(&another_session, &shared_terminate, &context) == nullptr);
        worker.join();
        release_under_gil(made);
        release_under_gil(claim_under_gil(false, 99));
    }
}

}  // namespace

int main() {
    std::thread stranger([] {
        while (!stop) assert(step(nullptr) % 99 == 0);
    });
    std::vector<std::thread> callers;
    for (otel_infer_buffer own = 1; own <= 4; own++) callers.emplace_back(call_blocking, own);
    for (auto &caller : callers) caller.join();
    stop = true;
    stranger.join();
    assert(step(nullptr) == 0);
}
