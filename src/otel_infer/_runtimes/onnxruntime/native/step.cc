// Stands in for onnxruntime::LaunchKernelStep::Execute, which every node goes through.
#include <cstring>
#include <iterator>
#include <utility>

#include "clock.h"
#include "hook.h"

namespace {

std::atomic<void *> original;
ort::Offsets offsets;

// The nodes of a blocking call that have ended, and are not yet in its buffer. A large node leaves
// the caches cold, so they are written many at once.
class EndedNodes {
public:
    void add(otel_infer_buffer buffer, uint32_t id, int64_t start_ns, int64_t end_ns, std::string_view note) {
        if (count_ == std::size(nodes_) || notes_size_ + note.size() > sizeof notes_) write(buffer);
        nodes_[count_++] = {start_ns, end_ns, id, static_cast<uint32_t>(note.size())};
        std::memcpy(notes_ + notes_size_, note.data(), note.size());
        notes_size_ += note.size();
    }

    void write(otel_infer_buffer buffer) {
        otel_infer_add(buffer, nodes_, std::exchange(count_, 0), notes_);
        notes_size_ = 0;
    }

private:
    uint32_t count_;
    size_t notes_size_;
    otel_infer_ended_job nodes_[96];
    char notes_[OTEL_INFER_LONGEST_NOTE];
};

// What a thread's steps share. It is one variable, since each look-up costs a call.
struct ThreadState {
    class NodeTimer *innermost;
    Claim *claim;  // of the blocking call that this thread is in
    const Graph *graph;
    EndedNodes ended;  // of that call
};

thread_local ThreadState thread_state;

// Times one node while it lives. The nodes of its body, if it has one, run inside it on the same thread.
class NodeTimer {
public:
    bool failed = true;  // unless it returns, since an exception may pass through

    NodeTimer(const ort::Step &step, const ort::Context &context, const bool *terminate)
        : thread_(thread_state), outer_(thread_.innermost), context_(context), node_(step.node_index),
          terminate_(terminate) {
        nested_ = outer_ != nullptr && outer_->terminate_ == terminate;
        // A direct step is of the main graph, and runs on the thread that made the call.
        bool is_direct = outer_ == nullptr && thread_.claim != nullptr && thread_.claim->state == context.state;
        claim_ = nested_ ? outer_->claim_ : is_direct ? thread_.claim : find_claim();
        if (claim_ == nullptr) return;
        is_counted_ = !nested_ && !is_direct;
        thread_.innermost = this;
        const Graph *graph = nested_ ? outer_->body_ : is_direct ? thread_.graph : nullptr;
        if (graph == nullptr || graph->state != context.state) graph = claim_->graphs->find(context.state, offsets);
        if (nested_) outer_->body_ = graph;
        if (is_direct) thread_.graph = graph;
        if (graph == nullptr || node_ >= graph->nodes.size()) return;
        id_ = graph->first_id + static_cast<uint32_t>(node_);
        if (is_direct) start_ns_ = now_ns();
        else mark_ = otel_infer_begin(claim_->buffer, id_, nested_ ? outer_->mark() : OTEL_INFER_OUTERMOST);
        if (!is_recorded()) return;
        arity_ = graph->arities[node_];
        note_.begin(id_);
        note_.add_tensors(context, node_, 0, arity_.inputs);  // Running the node may free them.
        note_.end_inputs();
    }

    ~NodeTimer() {
        if (claim_ == nullptr) return;
        if (is_recorded()) {
            if (!failed) note_.add_tensors(context_, node_, arity_.inputs + arity_.implicit_inputs, arity_.outputs);
            std::string_view note = note_.bytes();
            if (start_ns_ && !failed && thread_.claim == claim_) {
                thread_.ended.add(claim_->buffer, id_, start_ns_, now_ns(), note);
            } else {
                if (!note.empty()) otel_infer_note(claim_->buffer, mark(), note.data(), note.size());
                (failed ? otel_infer_fail : otel_infer_end)(mark());
            }
        }
        thread_.innermost = outer_;
        if (is_counted_) claim_->users--;
    }

private:
    bool is_recorded() const { return start_ns_ || mark_ != OTEL_INFER_DROPPED; }

    // Returns its mark, once it has been begun in the buffer after the nodes before it.
    otel_infer_mark mark() {
        if (start_ns_) {
            if (thread_.claim == claim_) thread_.ended.write(claim_->buffer);
            mark_ = otel_infer_begin_at(claim_->buffer, id_, OTEL_INFER_OUTERMOST, std::exchange(start_ns_, 0));
        }
        return mark_;
    }

    // Searches for this step's claim. A node that calls its own session again gets none.
    Claim *find_claim() const {
        Claim *claim = use_claim(context_.state, terminate_, &context_);
        for (const NodeTimer *outer = outer_; claim != nullptr && outer != nullptr; outer = outer->outer_)
            if (outer->claim_ == claim) return claim->users--, nullptr;
        return claim;
    }

    ThreadState &thread_;
    NodeTimer *outer_;
    const ort::Context &context_;
    size_t node_;
    const bool *terminate_;
    bool nested_, is_counted_ = false;
    Claim *claim_;
    const Graph *body_ = nullptr;
    otel_infer_mark mark_ = OTEL_INFER_DROPPED;
    int64_t start_ns_ = 0;  // of a direct step, until it has a mark
    uint32_t id_ = 0;
    Arity arity_{};
    ShapeNote note_;
};

ort::Status timed_execute(ort::Step *step, ort::Context *context, size_t stream, void *scope, const bool *terminate,
                          bool *continue_flag) {
    auto execute = reinterpret_cast<ort::Execute>(original.load());
    NodeTimer timer(*step, *context, terminate);
    ort::Status status = execute(step, context, stream, scope, terminate, continue_flag);
    timer.failed = !*continue_flag;
    return status;
}

}  // namespace

void set_thread_claim(Claim *claim) {
    if (thread_state.claim != nullptr) thread_state.ended.write(thread_state.claim->buffer);
    thread_state.claim = claim;
    thread_state.graph = nullptr;
}

const char *install(uintptr_t table, ort::Offsets found_offsets) {
    if (!otel_infer_connect(table)) return "the hook and the C core are of different versions";
    if (original.load() != nullptr) return nullptr;
    offsets = found_offsets;
    return replace_execute(reinterpret_cast<void *>(timed_execute), original);
}
