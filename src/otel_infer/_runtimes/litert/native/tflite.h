// The layouts of LiteRT's C interface for delegates, as far as we read them. The wheel has no
// headers, so trial.py checks these against the installed version.
#pragma once

#include <cstddef>
#include <cstdint>

namespace litert {

using Status = int;
constexpr Status OK = 0;

struct Ints {
    int size;
    const int *begin() const { return &size + 1; }
    const int *end() const { return begin() + size; }
};

struct Context;

struct Delegate {
    void *owner;
    Status (*prepare)(Context *, Delegate *);
    void *buffer_functions[3];
    int64_t flags;
    void *later_fields[8]; // zeros, for which LiteRT has defaults
};

constexpr int64_t ALLOWS_DYNAMIC_TENSORS = 1, NEEDS_PROPAGATED_SHAPES = 2;

struct Tensor {
    int type;
    void *data;
    const Ints *shape;
    float scale;
    int32_t zero_point;
    int allocation_type;
    size_t bytes;
    const void *allocation;
    const char *name;
    Delegate *delegate;
    int buffer_handle;
    bool is_stale, is_variable;
    struct {
        int type; // 0 for none
        void *parameters;
    } quantization;
    void *sparsity;
    const Ints *shape_signature; // with -1 for a free length
};

constexpr int IN_MODEL_FILE = 1; // an allocation type

struct Partition {
    Delegate *delegate;
    const Ints *replaced_nodes;
};

struct Node {
    const Ints *inputs, *outputs, *intermediates, *temporaries;
    void *user_data;
    const Partition *partition; // only if it has a delegate
    const void *custom_data;
    int custom_data_size;
    Delegate *delegate;
};

using Kernel = Status (*)(Context *, Node *);

struct Registration {
    void *init, *free, *prepare;
    Kernel invoke;
    void *profiling_string;
    int32_t builtin_code;
    const char *custom_name;
};

using GetPlan = Status (*)(Context *, const Ints **);
using GetNode = Status (*)(Context *, int, Node **, Registration **);

// Each subgraph has one.
struct Context {
    size_t tensor_count;
    GetPlan get_plan;
    Tensor *tensors;
    void *subgraph, *resize_tensor, *report_error, *add_tensors;
    GetNode get_node;
};

} // namespace litert
