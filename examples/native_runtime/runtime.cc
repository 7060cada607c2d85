#include "runtime.h"

#include <otel_infer.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>

namespace {

// Times a job until it goes out of scope. If an exception is the reason, the job has failed.
struct Timing {
    const otel_infer_mark mark;

    Timing(otel_infer_buffer buffer, uint32_t job, otel_infer_mark parent)
        : mark(otel_infer_begin(buffer, job, parent)) {}
    ~Timing() { (std::uncaught_exceptions() ? otel_infer_fail : otel_infer_end)(mark); }
};

}  // namespace

Perceptron::Perceptron() {
    for (Layer &layer : layers_)
        for (size_t n = 0; n < kWidth * kWidth; n++) layer.weights.push_back(std::sin(n) / 8);
}

void Perceptron::register_jobs() {
    constexpr uint64_t vector = kWidth * sizeof(float);
    const otel_infer_operation dense[] = {{"MatMul", (kWidth + 2) * vector, 0}, {"ReLU", 2 * vector, 0}};
    for (size_t n = 0; n < kLayers; n++) {
        std::string name = "dense" + std::to_string(n);
        layers_[n].job = otel_infer_register(name.c_str(), "cpu", dense, 2);
        layers_[n].shard_job = otel_infer_register((name + "/shard").c_str(), "cpu", nullptr, 0);
    }
}

std::vector<float> Perceptron::run(std::vector<float> values) {
    if (values.size() != kWidth) throw std::invalid_argument("the input must have 256 values");
    // Only the calling thread knows its run, so the pool's threads are handed the buffer.
    const otel_infer_buffer buffer = otel_infer_current();
    for (Layer &layer : layers_) {
        Timing whole(buffer, layer.job, OTEL_INFER_OUTERMOST);
        std::vector<float> next(kWidth);
        std::vector<std::future<void>> shards;
        for (size_t first = 0; first < kShards; first++) {
            shards.push_back(pool_.submit([&, first] {
                Timing shard(buffer, layer.shard_job, whole.mark);
                for (size_t row = first; row < kWidth; row += kShards) {
                    float sum = std::inner_product(values.begin(), values.end(), &layer.weights[row * kWidth], 0.f);
                    if (std::isnan(sum)) throw std::invalid_argument("a value is not a number");
                    next[row] = std::max(sum, 0.f);
                }
            }));
        }
        for (auto &shard : shards) shard.wait();
        for (auto &shard : shards) shard.get();
        values = std::move(next);
    }
    return values;
}
