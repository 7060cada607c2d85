// Stands in for onnxruntime::LaunchKernelStep::Execute, which every node goes through.
#include "hook.h"

namespace {

// The destructor makes the compiler return it through a hidden pointer, as ONNX Runtime's is.
struct Status {
    void *state;
    ~Status() {}
};

struct Step {
    const void *vtable;
    size_t node_index;
};

struct Context {
    const void *session_state;
};

using Execute = Status (*)(Step *, Context *, size_t, void *, const bool *, bool *);

std::atomic<void *> original;
Layout layout;

// One node under way. The nodes of its body, if it has one, run inside it on the same thread.
class Timing {
public:
    bool failed = true;  // unless it returns, since an exception may pass through

    Timing(const Step &step, const Context &context, const bool *terminate)
        : outer_(innermost), terminate_(terminate) {
        nested_ = outer_ != nullptr && outer_->terminate_ == terminate;
        claim_ = nested_ ? outer_->claim_ : use_claim(terminate, &context);
        if (claim_ == nullptr) claim_ = threads_own_claim(context);
        if (claim_ == nullptr) return;
        innermost = this;
        const Graph *graph = nested_ ? outer_->body_ : nullptr;
        if (graph == nullptr || graph->state != context.session_state)
            graph = claim_->graphs->find(context.session_state, layout);
        if (nested_) outer_->body_ = graph;
        if (graph != nullptr && step.node_index < graph->nodes.size()) {
            uint32_t id = graph->first_id + static_cast<uint32_t>(step.node_index);
            mark_ = otel_infer_begin(claim_->buffer, id, nested_ ? outer_->mark_ : OTEL_INFER_OUTERMOST);
        }
    }

    ~Timing() {
        if (claim_ == nullptr) return;
        (failed ? otel_infer_fail : otel_infer_end)(mark_);
        innermost = outer_;
        if (!nested_) claim_->users--;
    }

private:
    // Unless this step is of a session that a node of that claim's run has called.
    Claim *threads_own_claim(const Context &context) const {
        Claim *claim = use_claim(nullptr, &context);
        for (const Timing *outer = outer_; claim != nullptr && outer != nullptr; outer = outer->outer_)
            if (outer->claim_ == claim) return claim->users--, nullptr;
        return claim;
    }

    static inline thread_local Timing *innermost = nullptr;
    Timing *outer_;
    const bool *terminate_;
    bool nested_;
    Claim *claim_;
    const Graph *body_ = nullptr;
    otel_infer_mark mark_ = OTEL_INFER_DROPPED;
};

Status timed(Step *step, Context *context, size_t stream, void *scope, const bool *terminate, bool *go_on) {
    auto execute = reinterpret_cast<Execute>(original.load());
    Timing timing(*step, *context, terminate);
    Status status = execute(step, context, stream, scope, terminate, go_on);
    timing.failed = !*go_on;
    return status;
}

}  // namespace

const char *install(uintptr_t table, Layout given) {
    if (!otel_infer_connect(table)) return "the hook and the C core are of different versions";
    if (original.load() != nullptr) return nullptr;
    layout = given;
    return replace_execute(reinterpret_cast<void *>(timed), original);
}
