// The step hook: it times each node that ONNX Runtime launches, in the runs that have claimed it.
// Only module.cc knows Python.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "otel_infer.h"

// graphs.cc: which node a step launches.

// ONNX Runtime's KernelInfo_GetNodeName or KernelInfo_GetOperatorType.
using GetText = void *(*)(const void *kernel_info, char *text, size_t *size);

struct Layout {
    size_t kernels_offset;  // of the vector of kernels in a SessionState
    GetText get_name, get_type;
};

struct Node {
    std::string name, type;
};

// A main graph, or the body of a Loop or an If. A node's id is `first_id` plus its index.
struct Graph {
    const void *state;
    uint32_t first_id;
    std::vector<Node> nodes;
    const Graph *older;
};

// Those of one session, each copied when it first runs, so that no name outlives its owner.
class Graphs {
public:
    ~Graphs();
    const Graph *find(const void *state, const Layout &layout) noexcept;  // null without memory
    const Graph *newest() const { return newest_.load(); }

private:
    std::atomic<const Graph *> newest_{nullptr};
};

// claims.cc: which run a step belongs to.

// A run is known by the address of `terminate` in its RunOptions, which every step is given.
// A blocking call that has none, or whose options ONNX Runtime copies, claims null: any.
struct Claim {
    std::atomic<uint64_t> serial;  // 0 while free
    std::atomic<const bool *> terminate;
    // Callers may share RunOptions. A blocking call's steps are told apart by the thread that
    // runs them or, under ORT_PARALLEL, by their context, which lies on that thread's stack.
    std::atomic<uintptr_t> thread, stack_low, stack_high;
    std::atomic<uint32_t> users;  // steps under way, which keep the members below unchanged
    otel_infer_buffer buffer;
    Graphs *graphs;
};

// The caller keeps calls of these two apart. `claim` returns null if there is no room.
Claim *claim(const bool *terminate, bool blocking, otel_infer_buffer, std::shared_ptr<Graphs>);
void release(Claim *);
// From any thread. Take one off the result's `users` when done with it.
Claim *use_claim(const bool *terminate, const void *context);

// vtable.cc and step.cc: putting the hook in place. Each returns why it cannot, or null.

const char *replace_execute(void *replacement, std::atomic<void *> &original);
const char *install(uintptr_t table, Layout);
