// What the hook knows of llama.cpp. trial.py checks all of it, and finds what differs by version.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ggml {

constexpr int kDimensions = 4, kSources = 10;

// The start of ggml_tensor. A node of a graph is the tensor that it computes.
struct Tensor {
    int32_t type;
    void *buffer;
    int64_t lengths[kDimensions];  // the innermost first
    size_t strides[kDimensions];
    uint32_t op;
    int32_t op_params[16];
    int32_t flags;
    const Tensor *sources[kSources];
};

using EvalCallback = bool (*)(const Tensor *node, bool ask, void *data);
using AbortCallback = bool (*)(void *data);

template <class Function> struct Callback {
    Function function;
    void *data;
};

struct Layout {
    Py_ssize_t eval_callback, abort_callback;  // their offsets in a llama_context
    int views_are_run;                         // whether the CPU backend stops at nodes that do no work
    int fuses_norms;                           // whether it runs RMS_NORM and the next MUL as one
    int compute_flag;                          // without which it skips a node, or 0
};

// Each function's member, its symbol, and its type. Only the first is not public.
#define GGML_FUNCTIONS(F)                                                                 \
    F(scheduler_of, "_ZNK13llama_context9get_schedEv", void *(void *))                    \
    F(set_abort_callback, "llama_set_abort_callback", void(void *, AbortCallback, void *)) \
    F(set_eval_callback, "ggml_backend_sched_set_eval_callback", void(void *, EvalCallback, void *)) \
    F(backend_count, "ggml_backend_sched_get_n_backends", int(void *))                    \
    F(backend_at, "ggml_backend_sched_get_backend", void *(void *, int))                  \
    F(split_count, "ggml_backend_sched_get_n_splits", int(void *))                        \
    F(backend_of, "ggml_backend_sched_get_tensor_backend", void *(void *, const Tensor *)) \
    F(backend_name, "ggml_backend_name", const char *(void *))                            \
    F(name_of, "ggml_get_name", const char *(const Tensor *))                             \
    F(operation_of, "ggml_op_desc", const char *(const Tensor *))                         \
    F(op_name, "ggml_op_name", const char *(uint32_t))                                    \
    F(type_name, "ggml_type_name", const char *(int32_t))                                 \
    F(is_quantized, "ggml_is_quantized", bool(int32_t))                                   \
    F(type_size, "ggml_type_size", size_t(int32_t))                                       \
    F(block_size, "ggml_blck_size", int64_t(int32_t))

template <class Function> using Pointer = Function *;

struct Library {
#define MEMBER(member, symbol, type) Pointer<type> member;
    GGML_FUNCTIONS(MEMBER)
#undef MEMBER
};

}  // namespace ggml
