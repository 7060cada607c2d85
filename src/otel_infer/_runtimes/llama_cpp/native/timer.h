// Times the nodes of one llama_context, without splitting its graph.
//
// The scheduler lists each part of a graph to the eval callback, just before it computes that part.
// The CPU backend then calls the abort callback after each node, on the calling thread, but does
// not say which node that was. So the list is followed, and the two counts must agree at the end.
// Each node leaves the processor's caches cold, so only the clock is read between two of them.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <otel_infer.h>

#include <string>
#include <vector>

#include "layout.h"

inline ggml::Library library;
inline ggml::Layout layout;

// Only the used tensors are written: the output, and then the inputs.
struct Note {
    struct Tensor {
        int32_t type;
        uint32_t lengths[ggml::kDimensions];
    };
    uint32_t job, is_fused;
    Tensor tensors[ggml::kSources + 2];
};

class NodeTimer {
public:
    // Sets the context's callbacks, unless `problem` then says why not.
    void attach(void *context, otel_infer_buffer buffer, bool with_shapes);
    // Puts the application's callbacks back. It can be repeated.
    void detach();
    bool is_attached() const { return context_ != nullptr; }

    std::string problem;  // why the latest call's jobs cannot be used

private:
    struct Listed {
        const ggml::Tensor *node, *fused;
        uint32_t id, layer_id;
        int layer;
    };
    struct KnownJob {
        std::string name;
        const char *operation = nullptr, *backend = nullptr;
        uint32_t id = 0, layer_id = 0;
        int layer = 0;
    };

    static bool on_eval(const ggml::Tensor *node, bool ask, void *timer);
    static bool on_abort(void *timer);
    void set_eval_callback(ggml::Callback<ggml::EvalCallback> callback);
    bool list(const ggml::Tensor *node);
    void advance();
    const KnownJob &job_of(const ggml::Tensor *node, const char *backend);
    otel_infer_mark begin(const Listed &work, int64_t start_ns);
    void write_note(const Listed &work, otel_infer_mark mark);

    void *context_ = nullptr, *cpu_ = nullptr;
    ggml::Callback<ggml::AbortCallback> their_abort_{};
    otel_infer_buffer buffer_ = 0;
    std::vector<Listed> listed_;   // the jobs of the part that is being computed
    std::vector<int64_t> starts_;  // of that part's nodes. It is all that is touched as they run.
    std::vector<KnownJob> known_;  // by their order in the latest call, which the next one repeats
    size_t next_ = 0, job_count_ = 0;
    otel_infer_mark layer_mark_ = 0;  // 0 unless one is open
    int64_t part_end_ns_ = 0;
    int layer_ = 0;
    bool is_on_cpu_ = true, is_lost_ = false, with_shapes_ = false;
};
