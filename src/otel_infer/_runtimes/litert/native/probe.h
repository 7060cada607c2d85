// A delegate that claims no node. It serves one interpreter, whose subgraphs LiteRT shows to it.
#pragma once

#include <unordered_map>
#include <vector>

#include "otel_infer.h"
#include "tflite.h"

// What a node's tensors were like when it ran within another, which it may do many times a run.
struct SeenShapes {
    otel_infer_buffer run = 0; // 0 if it was outermost, so that its tensors are still as they were
    uint64_t shapes = 0;
};

constexpr uint64_t SHAPES_VARIED = 0;

struct Graph {
    litert::Context *context;
    // LiteRT takes these two out of the context once a delegate has been applied.
    litert::GetPlan get_plan;
    litert::GetNode get_node;
    uint32_t first_id; // A job's id is this plus its node's index.
    std::vector<uint64_t> shapes_in_file; // of each tensor
    std::vector<SeenShapes> seen_shapes;  // of each node; never resized, since runs write to it
    uintptr_t first_node = 0, node_stride = 1;
};

struct Probe {
    Probe();
    litert::Delegate delegate{};
    std::vector<Graph> graphs;
    std::unordered_map<const litert::Context *, size_t> graph_indexes;
    bool is_reliable = true;
};

// The run that a thread is in.
struct Recording {
    Probe *probe;
    otel_infer_buffer buffer;
    otel_infer_mark parent;
};

extern thread_local Recording recording;

// Wraps any kernel that is new, and returns whether every node that can run is timed. It needs the GIL.
bool wrap_kernels(Probe &probe);

// Returns null for an optional tensor that is left out.
const litert::Tensor *tensor_at(const litert::Context *context, int index);
uint64_t hash_of_shape(const litert::Tensor &tensor);
uint64_t hash_of_shapes(const litert::Context *context, const litert::Node &node);

inline uint64_t hash_combine(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 29;
}
