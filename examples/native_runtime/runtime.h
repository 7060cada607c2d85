// A perceptron. Each layer is a job, and its rows are shared out among a pool of threads.
#pragma once

#include <atomic>
#include <vector>

#include "pool.h"

class Perceptron {
public:
    static constexpr size_t kWidth = 256, kLayers = 3, kShards = 4;

    Perceptron();
    void register_jobs();  // once otel_infer_connect has been called
    std::vector<float> run(std::vector<float> values);  // from any number of threads at once

private:
    struct Layer {
        std::vector<float> weights;
        std::atomic<uint32_t> job, shard_job;
    };

    Layer layers_[kLayers] = {};
    Pool pool_{2};
};
